"""Makes three tensors, drops two, and prints what PyTorch says that it has taken from CUDA."""

import json
import os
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
print(json.dumps(expected), flush=True)
os._exit(0)
