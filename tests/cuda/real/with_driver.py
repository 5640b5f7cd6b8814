"""Uses the CUDA driver through ctypes, and prints what it has held. With an argument, it only looks for a device."""

import ctypes
import json
import sys
from ctypes import byref, c_int, c_size_t, c_void_p

MIB = 1 << 20
OUT_OF_MEMORY = 2
PINNED, ON_DEVICE, ON_HOST_NUMA, FABRIC_HANDLE = 1, 1, 3, 8

driver = ctypes.CDLL("libcuda.so.1")


def must(name, *arguments):
    error = getattr(driver, name)(*arguments)
    if error:
        sys.exit(f"{name} fails with error {error}")


def properties(handle_types, location):
    """Those of a pool and of a physical allocation start alike."""
    return (c_int * 32)(PINNED, handle_types, location)


context, kept, dropped, pool = (c_void_p() for _ in range(4))
must("cuInit", 0)
must("cuDevicePrimaryCtxRetain", byref(context), 0)
if sys.argv[1:]:
    sys.exit(0)
must("cuCtxSetCurrent", context)
# As the runtime does, release the context while the process exits. Python's own exit handlers would run before that.
ctypes.CDLL(None)["__cxa_atexit"](driver.cuDevicePrimaryCtxRelease_v2, None, None)

must("cuMemAlloc_v2", byref(kept), c_size_t(8 * MIB))
must("cuMemAlloc_v2", byref(dropped), c_size_t(64 * MIB))
must("cuMemFree_v2", dropped)
must("cuMemAllocManaged", byref(dropped), c_size_t(16 * MIB), 1)
must("cuMemFree_v2", dropped)
expected = [
    {"space": "device", "peak_bytes": 72 * MIB, "leaked_bytes": 8 * MIB},
    {"space": "managed", "peak_bytes": 16 * MIB, "leaked_bytes": 0},
]

# Drivers before CUDA 12.2 have no pools on the host.
if hasattr(driver, "cuMemPoolCreate") and driver.cuMemPoolCreate(byref(pool), properties(0, ON_HOST_NUMA)) == 0:
    must("cuMemAllocFromPoolAsync", byref(dropped), c_size_t(4 * MIB), pool, None)
    must("cuMemFreeAsync", dropped, None)
    expected.append({"space": "pinned", "peak_bytes": 4 * MIB, "leaked_bytes": 0})

# NCCL and PyTorch probe for fabric handles in this way. Only the second failure is for lack of memory.
if driver.cuMemCreate(byref(dropped), c_size_t(2 * MIB), properties(FABRIC_HANDLE, ON_DEVICE), c_size_t(0)) == 0:
    must("cuMemRelease", dropped)
if driver.cuMemAlloc_v2(byref(dropped), c_size_t(1 << 40)) != OUT_OF_MEMORY:
    sys.exit("asking for a terabyte does not run out of memory")
print(json.dumps([*expected, {"failures": 1}]), flush=True)
