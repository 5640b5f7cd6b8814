"""Makes tensors on the CPU, prints what PyTorch's own profiler says of them, and runs out of memory."""

import json
import os

import torch

MIB = 1 << 20


def step():
    weights = torch.empty(64 * MIB, dtype=torch.uint8)
    view = weights.view(1024, -1)
    scratch = torch.ones(4 * MIB) + 1
    del scratch
    return view


with torch.profiler.profile(profile_memory=True) as profile:
    step()
events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
print(json.dumps([event.nbytes() for event in events if event.name() == "[memory]"]), flush=True)
kept = step()
try:
    torch.empty(1 << 50, dtype=torch.uint8)
except RuntimeError:
    os._exit(0)
os._exit(1)
