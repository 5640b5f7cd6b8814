"""One line keeps many small objects, and another makes more that it drops. With an argument, tracemalloc measures them."""

import sys


def load():
    rows = [None] * 100_000
    for number in range(len(rows)):
        rows[number] = bytes(111)
    return rows


rows = load()
for _ in range(50_000):
    bytes(400)
if sys.argv[1:]:
    import tracemalloc

    print(tracemalloc.take_snapshot().statistics("lineno")[0].size)
