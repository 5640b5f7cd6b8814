"""Keeps objects in an attribute of a module's object, and fewer in a plain list."""

# It imports nothing: compiling a module would leave stale pointers, which depend on the heap's layout.


class Entry:
    def __init__(self, number):
        self.body = bytes(2000 + number % 2)


class Cache:
    def __init__(self):
        self.hits = 0
        self.entries = {}


cache = Cache()
recent = [str(number) * 50 for number in range(3000)]
for number in range(5000):
    cache.entries[number] = Entry(number)
blobs = [bytes(3_000_000)]
# What a block's last owner might have left in it.
leftover = bytearray((id(blobs[0]) + 100_000).to_bytes(8, "little"))
