"""In a subinterpreter, has C allocate with the GIL, and then from the same place without it."""

from _testcapi import run_in_subinterp

TENANT = """
import ctypes

def serve():
    ctypes.PyDLL("./libbridge.so").take_twice(ctypes.pythonapi.PyEval_SaveThread, ctypes.pythonapi.PyEval_RestoreThread)

serve()
"""


def host():
    assert run_in_subinterp(TENANT) == 0


host()
