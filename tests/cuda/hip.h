/* AMD's prototypes. */
#pragma once
#define __HIP_PLATFORM_AMD__
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#include "common.h"
#include <hip/hip_runtime_api.h>

/* How the stand-in interprets these streams. */
#define CAPTURED_STREAM ((hipStream_t)0xca9)
#define STREAM_OF_DEVICE_1 ((hipStream_t)0x57e)
#define DEVICE_BYTES (1ul << 33)
#define OK(call) CHECK((int)(call) == 0, "%s failed", #call)
