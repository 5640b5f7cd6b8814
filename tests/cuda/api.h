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
/* Pools that the program has not been seen to get: on the second of the two devices, and on the host. */
#define POOL ((CUmemoryPool)0x901)
#define UNSEEN_HOST_POOL ((CUmemoryPool)0x902)
#define DEVICE_BYTES (1ul << 33)
#define OK(call) CHECK((int)(call) == 0, "%s failed", #call)
