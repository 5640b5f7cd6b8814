"""Runs unlike Python frames under like native ones, in a callback from C. Some calls of the interpreter's have no frame at the time."""

import ctypes
import gc

bridge = ctypes.CDLL("./libbridge.so")


class Mortal:
    def __del__(self):
        bytes(7001)


def dive(levels):
    return dive(levels - 1) if levels else bytes(7002)


def generate():
    yield


def hold(_):
    """What it holds is freed once its frame has gone."""
    _mortal = Mortal()


def collecting(*_):
    bytes(7003)


def callback():
    # The first has more frames than a stack keeps.
    for levels in (100, 3, 60, 0, 61, 62, 63):
        dive(levels)
    for _ in range(3):
        list(map(hold, [0]))
        list(map(hold, [1]))
    # A generator is made before its frame begins, and a collection may start then.
    gc.callbacks.append(collecting)
    gc.set_threshold(1)
    list(zip(iter(generate, None), range(50)))
    list(zip(iter(generate, None), range(51)))
    gc.collect()
    gc.callbacks.clear()


def dispatch():
    bridge.deliver(ctypes.CFUNCTYPE(None)(callback))


dispatch()
