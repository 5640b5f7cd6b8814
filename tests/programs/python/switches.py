"""Greenlets take turns at the same addresses of the stack."""

from greenlet import getcurrent, greenlet
from witness import mark

hub = getcurrent()


def wait(depth, size):
    if depth:
        return list(map(wait, [depth - 1], [size]))
    hub.switch()
    mark(size)


waiting = [greenlet(wait) for _ in range(300)]
for number, one in enumerate(waiting):
    one.switch(number % 5, 7_700_001 + number)
for number, one in enumerate(waiting):
    one.switch() if number % 3 else one.throw()
