"""Allocates through NVIDIA's own bindings."""

from cuda.bindings import driver


def ok(outcome):
    error, *values = outcome
    assert error == driver.CUresult.CUDA_SUCCESS, error
    return values[0] if values else None


ok(driver.cuInit(0))
ok(driver.cuCtxSetCurrent(ok(driver.cuDevicePrimaryCtxRetain(1))))
ok(driver.cuMemFree(ok(driver.cuMemAlloc(1 << 20))))
ok(driver.cuMemFreeAsync(ok(driver.cuMemAllocAsync(2 << 20, 0)), 0))
ok(driver.cuMemAllocManaged(3 << 20, 1))
