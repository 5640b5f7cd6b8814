"""Python calls C, which calls Python, which calls C that allocates. With an argument, that C crashes."""

import ctypes
import sys

bridge = ctypes.CDLL("./libbridge.so")


def fetch():
    bridge.crash() if sys.argv[1:] else bridge.take_block()


def on_event():
    fetch()


def dispatch():
    bridge.deliver(ctypes.CFUNCTYPE(None)(on_event))


dispatch()
