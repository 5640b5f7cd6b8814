/* NVIDIA's prototypes, with every version of each function under its exported name. */
#pragma once
#define __CUDA_API_VERSION_INTERNAL
#define CUDA_ENABLE_DEPRECATED
#include "common.h"
#include <cuda.h>
#include <cuda_runtime_api.h>

/* How the mock driver interprets these streams. */
#define CAPTURED_STREAM ((CUstream)0xca9)
#define STREAM ((CUstream)0x57e)
/* The mock driver's one pool is on the second of its two devices. */
#define POOL ((CUmemoryPool)0x901)
#define DEVICE_BYTES (1ul << 33)
#define OK(call) CHECK((int)(call) == 0, "%s failed", #call)
