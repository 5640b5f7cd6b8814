/* Calls every entry point of the driver that is hooked: by linking, or with BY_DLSYM through dlsym. */
#include "api.h"

#ifdef BY_DLSYM
#define CALL(name, ...) OK(((__typeof__(name) *)symbol_of(dlopen("libcuda.so.1", RTLD_NOW), #name))(__VA_ARGS__))
#else
#define CALL(name, ...) OK(name(__VA_ARGS__))
#endif

static CUdeviceptr p, q;
static void *host;

static void plain(void)
{
    size_t pitch;
    /* Their neighbours would show if more than 32 bits were read. */
    struct { CUdeviceptr_v1 p; unsigned after, pitch, last; } old = {0, ~0u, 0, ~0u};
    CALL(cuMemAlloc_v2, &p, 5ul << 30); CALL(cuMemFree_v2, p);
    CALL(cuMemAllocPitch_v2, &p, &pitch, 100, 7, 4); CALL(cuMemFree_v2, p);
    CALL(cuMemAllocManaged, &p, 1001, CU_MEM_ATTACH_GLOBAL); CALL(cuMemFree_v2, p);
    CALL(cuMemAlloc, &old.p, 1002); CALL(cuMemFree, old.p);
    CALL(cuMemAllocPitch, &old.p, &old.pitch, 600, 3, 4); CALL(cuMemFree, old.p);
    CALL(cuMemAllocHost_v2, &host, 1003); CALL(cuMemFreeHost, host);
    CALL(cuMemAllocHost, &host, 1004); CALL(cuMemFreeHost, host);
    CALL(cuMemHostAlloc, &host, 1005, 0); CALL(cuMemFreeHost, host);
    CALL(cuMemHostRegister_v2, &old, 16, 0); CALL(cuMemHostUnregister, &old);
    CALL(cuMemHostRegister, &old, 8, 0); CALL(cuMemHostUnregister, &old);
}

static void ordered(void)
{
    CALL(cuMemAllocAsync, &p, 2001, STREAM);
    CALL(cuMemAllocAsync, &q, 2002, CAPTURED_STREAM); CALL(cuMemFreeAsync, p, CAPTURED_STREAM);
    CALL(cuMemFreeAsync, p, STREAM);
    CALL(cuMemAllocAsync_ptsz, &p, 2003, NULL); CALL(cuMemFreeAsync_ptsz, p, NULL);
    CALL(cuMemAllocFromPoolAsync, &p, 2004, POOL, NULL); CALL(cuMemFree_v2, p);
    CALL(cuMemAllocFromPoolAsync_ptsz, &p, 2005, POOL, STREAM); CALL(cuMemFree_v2, p);
    CALL(cuMemPoolImportPointer, &p, POOL, &(CUmemPoolPtrExportData){{[63] = 9}}); CALL(cuMemFree_v2, p);
}

static void virtual_memory(void)
{
    CUmemAllocationProp properties = {.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = 1}};
    CUmemGenericAllocationHandle first, second, again;
    CALL(cuMemCreate, &first, 2 << 20, &properties, 0); CALL(cuMemCreate, &second, 4 << 20, &properties, 0);
    CALL(cuMemMap, 1ul << 40, 2 << 20, 0, first, 0); CALL(cuMemMap, (1ul << 40) + (2 << 20), 4 << 20, 0, second, 0);
    CALL(cuMemMap, 1ul << 41, 2 << 20, 0, first, 0);
    CALL(cuMemRetainAllocationHandle, &again, (void *)(1ul << 41));
    CALL(cuMemRelease, first); CALL(cuMemRelease, second);
    CALL(cuMemAlloc_v2, &p, 3001);
    CALL(cuMemUnmap, 1ul << 40, 6 << 20); CALL(cuMemUnmap, 1ul << 41, 2 << 20);
    CALL(cuMemFree_v2, p);
    CALL(cuMemRelease, again);
}

static void shared_and_arrays(void)
{
    CUipcMemHandle handle = {{[0] = 3, [63] = 44}};
    CUarray array;
    CUmipmappedArray levels;
    CALL(cuIpcOpenMemHandle, &p, handle, 1); CALL(cuIpcCloseMemHandle, p);
    CALL(cuIpcOpenMemHandle_v2, &p, handle, 1); CALL(cuIpcOpenMemHandle_v2, &p, handle, 1); CALL(cuIpcCloseMemHandle, p);
    CALL(cuArrayCreate_v2, &array, &(CUDA_ARRAY_DESCRIPTOR){30, 7, CU_AD_FORMAT_HALF, 4}); CALL(cuArrayDestroy, array);
    CALL(cuIpcCloseMemHandle, p);
    CALL(cuArrayCreate, &array, &(CUDA_ARRAY_DESCRIPTOR_v1){31, 0, CU_AD_FORMAT_FLOAT, 2}); CALL(cuArrayDestroy, array);
    CALL(cuArray3DCreate_v2, &array, &(CUDA_ARRAY3D_DESCRIPTOR){9, 7, 5, CU_AD_FORMAT_SIGNED_INT8, 1}); CALL(cuArrayDestroy, array);
    CALL(cuArray3DCreate, &array, &(CUDA_ARRAY3D_DESCRIPTOR_v1){9, 7, 3, CU_AD_FORMAT_FLOAT, 1}); CALL(cuArrayDestroy, array);
    CALL(cuMipmappedArrayCreate, &levels, &(CUDA_ARRAY3D_DESCRIPTOR){16, 8, 2, CU_AD_FORMAT_FLOAT, 4}, 3);
    CALL(cuMipmappedArrayDestroy, levels);
}

/* Leaves 4,002 and 4,003 bytes, which no context owns, and 4,008. */
static __attribute__((noinline)) void contexts(CUcontext primary)
{
    CUcontext made[4], other;
    CUmemAllocationProp properties = {.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = 0}};
    CALL(cuCtxCreate, &made[0], 0, 0); CALL(cuMemAlloc_v2, &p, 4000);
    CALL(cuCtxCreate_v2, &made[1], 0, 1); CALL(cuMemHostAlloc, &host, 4001, 0);
    CALL(cuCtxCreate_v3, &made[2], NULL, 0, 0, 0); CALL(cuMemAllocAsync, &p, 4002, NULL); CALL(cuMemAlloc_v2, &p, 1);
    CALL(cuCtxCreate_v4, &made[3], NULL, 0, 0); CALL(cuMemCreate, &p, 4003, &properties, 0); CALL(cuMemAlloc_v2, &p, 2);
    CALL(cuCtxSetCurrent, primary);
    CALL(cuMemAlloc_v2, &p, 4004); CALL(cuDevicePrimaryCtxReset_v2, 0);
    CALL(cuMemAlloc_v2, &p, 4005); CALL(cuDevicePrimaryCtxReset, 0);
    CALL(cuCtxDestroy, made[0]);
    for (int i = 1; i < 4; i++) CALL(cuCtxDestroy_v2, made[i]);
    CALL(cuMemAlloc_v2, &p, 4006);
    CALL(cuDevicePrimaryCtxRetain, &other, 0); CALL(cuDevicePrimaryCtxRelease_v2, 0);
    CALL(cuDevicePrimaryCtxRetain, &other, 1); CALL(cuCtxSetCurrent, other); CALL(cuMemAlloc_v2, &p, 4007);
    CALL(cuDevicePrimaryCtxRelease, 1); CALL(cuDevicePrimaryCtxRelease_v2, 0);
    CALL(cuDevicePrimaryCtxRetain, &other, 1); CALL(cuMemAlloc_v2, &p, 4008);
}

int main(void)
{
    CUcontext primary;
    CALL(cuDevicePrimaryCtxRetain, &primary, 0); CALL(cuCtxSetCurrent, primary);
    plain(), ordered(), virtual_memory(), shared_and_arrays(), contexts(primary);
}
