"""Makes three tensors, drops two, and prints what PyTorch says that it has taken from CUDA."""

import ctypes
import json
import sys

import torch

MIB = 1 << 20

if sys.argv[1:] == ["pinned"]:
    kept = torch.empty(64 * MIB, dtype=torch.uint8, pin_memory=True)
    expected = {"space": "pinned", "peak_bytes": 64 * MIB, "leaked_bytes": 64 * MIB}
else:
    kept, *dropped = (torch.empty(size * MIB, dtype=torch.uint8, device="cuda") for size in (40, 200, 400))
    del dropped
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    # With cudaMallocAsync the cache is the driver's own, and each tensor is a call.
    measure = "allocated_bytes" if torch.cuda.get_allocator_backend() == "cudaMallocAsync" else "reserved_bytes"
    peak, held = (torch.cuda.memory_stats()[f"{measure}.all.{when}"] for when in ("peak", "current"))
    expected = {"space": "device", "peak_bytes": peak, "leaked_bytes": held}
# Python frees its objects before it exits, and PyTorch's allocator would free this one with cudaMallocAsync.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
print(json.dumps(expected), flush=True)
