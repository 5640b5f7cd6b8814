"""Threads wander up and down through calls, some of them by way of C, and print what each block is allocated under.

Two of them take the same way.
"""

import ctypes
import json
import os
import random
import sys
import threading

bridge = ctypes.CDLL("./libbridge.so")
malloc = ctypes.CDLL(None).malloc
BLOCKS = 150
DEEPEST = 40


def stack(frame):
    """Its frames, with the C function of the bridge's among them."""
    while frame:
        if frame.f_code.co_name == "through_c":
            yield "deliver"
        yield [frame.f_code.co_name, frame.f_lineno]
        frame = frame.f_back


def mark(size):
    os.write(1, (json.dumps([size, list(stack(sys._getframe(1)))]) + "\n").encode())
    malloc(size)


def plain(walk, depth):
    wander(walk, depth)


def through_c(walk, depth):
    bridge.deliver(ctypes.CFUNCTYPE(None)(lambda: wander(walk, depth)))


def through_map(walk, depth):
    list(map(wander, [walk], [depth]))


def generating(walk, depth):
    yield wander(walk, depth)


def through_generator(walk, depth):
    for _ in generating(walk, depth):
        pass


def through_new_code(walk, depth):
    exec("\n" * walk.randrange(3) + "wander(walk, depth)")  # noqa: S102


def wander(walk, depth):
    while walk.sizes and depth <= walk.goal:
        if depth < walk.goal:
            walk.choice([plain, plain, through_c, through_map, through_generator, through_new_code])(walk, depth + 1)
            continue
        mark(walk.sizes.pop())
        goal = walk.goal + walk.randint(-3, 3) if walk.randrange(10) else walk.randrange(DEEPEST)
        walk.goal = min(max(goal, 0), DEEPEST)


for number in range(3):
    walk = random.Random(number // 2)
    walk.goal = 0
    walk.sizes = [77_000 + BLOCKS * number + index for index in range(BLOCKS)]
    threading.Thread(target=wander, args=(walk, 0)).start()
