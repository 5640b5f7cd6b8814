"""Makes a long chain of calls from one line, several times. Each time, another of the calls goes by way of C."""

import ctypes
import sys

LEVELS = int(sys.argv[1])


def step(level):
    calls[level](level + 1)


def allocate(_):
    bytearray(7_700_000 + detour)


for detour in range(4):
    calls = [step] * (LEVELS - 1) + [allocate]
    calls[detour] = ctypes.CFUNCTYPE(None, ctypes.c_int)(step)
    step(0)
