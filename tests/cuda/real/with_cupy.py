"""Makes two arrays, drops one, and prints what CuPy's pool says that it has taken from CUDA."""

import ctypes
import json

import cupy

pool = cupy.get_default_memory_pool()
kept, dropped = (cupy.empty(size << 20, dtype=cupy.uint8) for size in (40, 200))
peak = pool.total_bytes()
del dropped
pool.free_all_blocks()
# Python would free these before it exits.
ctypes.pythonapi.Py_IncRef(ctypes.py_object((kept, pool)))
print(json.dumps({"space": "device", "peak_bytes": peak, "leaked_bytes": pool.total_bytes()}), flush=True)
