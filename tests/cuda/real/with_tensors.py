"""Makes three tensors on the GPU, drops two, runs out of memory, and prints what PyTorch says of its tensors."""

import json
import os

import torch

MIB = 1 << 20

kept, *dropped = (torch.empty(size * MIB, dtype=torch.uint8, device="cuda") for size in (40, 200, 400))
del dropped
failures = 0
try:
    torch.empty(1 << 42, dtype=torch.uint8, device="cuda")
except torch.cuda.OutOfMemoryError:
    failures += 1
expected = {
    "space": "tensor",
    "device_type": "cuda",
    "peak_bytes": torch.cuda.max_memory_allocated(),
    "leaked_bytes": torch.cuda.memory_allocated(),
    "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
}
assert failures == 1
print(json.dumps(expected), flush=True)
os._exit(0)
