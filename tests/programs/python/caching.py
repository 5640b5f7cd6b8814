"""Does what PyTorch's caching allocator does for a GPU, through the real libc10 and the stand-in for the driver."""

import ctypes
import importlib.util
import os
from ctypes import byref, c_int64, c_size_t, c_uint16, c_void_p

MIB = 1 << 20
CUDA_1 = c_uint16(0x0101)

c10 = ctypes.CDLL(importlib.util.find_spec("torch").submodule_search_locations[0] + "/lib/libc10.so")
driver = ctypes.CDLL("./libcuda.so")
segment = c_void_p()
reserved = c_size_t(20 * MIB)


def report(offset, change):
    block = c_void_p(segment.value + offset * MIB)
    c10._ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE(block, c_int64(change * MIB), 0, reserved, CUDA_1)


assert driver.cuInit(0) == 0 and driver.cuCtxCreate_v2(byref(c_void_p()), 0, 1) == 0
assert driver.cuMemAlloc_v2(byref(segment), reserved) == 0
report(0, 2)
report(2, 8)
report(0, -2)
c10._ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE(c_int64(99 * MIB), 0, reserved, CUDA_1)
os._exit(0)
