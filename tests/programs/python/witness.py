"""Allocates marked blocks, and prints the stack that the interpreter itself sees for each."""

import ctypes
import json
import os
import sys
import traceback

malloc = ctypes.CDLL(None).malloc
malloc.argtypes = [ctypes.c_size_t]
malloc.restype = ctypes.c_void_p


def mark(size):
    stack = [
        [getattr(frame.f_code, "co_qualname", frame.f_code.co_name), frame.f_code.co_filename, line]
        for frame, line in traceback.walk_stack(sys._getframe(1))
    ]
    os.write(1, (json.dumps([size, stack]) + "\n").encode())
    malloc(size)
