"""Marks a block in a subinterpreter, where ctypes may not load, and then one in the main interpreter."""

from _testcapi import run_in_subinterp

from witness import mark

assert run_in_subinterp("def serve():\n  bytearray(7_800_000)\n\nserve()") == 0
mark(7_700_001)
