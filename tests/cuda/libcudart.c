/* A mock of the CUDA runtime. Like the real one, it opens the driver and asks it for its functions,
 * and releases the primary context in an exit handler. */
#include "api.h"

static void *look_up(const char *name);

static void shut_down(void)
{
    dprintf(1, "the runtime shuts down\n");
    ((__typeof__(cuDevicePrimaryCtxRelease_v2) *)look_up("cuDevicePrimaryCtxRelease"))(0);
}

static void *look_up(const char *name)
{
    static __typeof__(cuGetProcAddress_v2) *get;
    void *function;
    if (!get) {
        CUcontext context;
        get = symbol_of(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
        ((__typeof__(cuDevicePrimaryCtxRetain) *)look_up("cuDevicePrimaryCtxRetain"))(&context, 0);
        ((__typeof__(cuCtxSetCurrent) *)look_up("cuCtxSetCurrent"))(context);
        atexit(shut_down);
    }
    get(name, &function, CUDA_VERSION, 0, NULL);
    return function;
}
#define DRIVER(name, suffix, ...) (cudaError_t)((__typeof__(name##suffix) *)look_up(#name))(__VA_ARGS__)
#define P (CUdeviceptr *)p

cudaError_t cudaMalloc(void **p, size_t size) { return size ? DRIVER(cuMemAlloc, _v2, P, size) : (*p = NULL, cudaSuccess); }
cudaError_t cudaMallocPitch(void **p, size_t *pitch, size_t width, size_t height) { return DRIVER(cuMemAllocPitch, _v2, P, pitch, width, height, 4); }
cudaError_t cudaMalloc3D(struct cudaPitchedPtr *p, struct cudaExtent e) { return cudaMallocPitch(&p->ptr, &p->pitch, e.width, e.height * e.depth); }
cudaError_t cudaMallocManaged(void **p, size_t size, unsigned flags) { return DRIVER(cuMemAllocManaged, , P, size, flags); }
cudaError_t cudaFree(void *p) { return p ? DRIVER(cuMemFree, _v2, (size_t)p) : cudaSuccess; }
cudaError_t cudaHostAlloc(void **p, size_t size, unsigned flags) { return DRIVER(cuMemHostAlloc, , p, size, flags); }
cudaError_t cudaMallocHost(void **p, size_t size) { return cudaHostAlloc(p, size, 0); }
cudaError_t cudaFreeHost(void *p) { return DRIVER(cuMemFreeHost, , p); }
cudaError_t cudaHostRegister(void *p, size_t size, unsigned flags) { return DRIVER(cuMemHostRegister, _v2, p, size, flags); }
cudaError_t cudaHostUnregister(void *p) { return DRIVER(cuMemHostUnregister, , p); }
#define ORDERED(suffix) \
    cudaError_t cudaMallocAsync##suffix(void **p, size_t size, cudaStream_t stream) { return DRIVER(cuMemAllocAsync, , P, size, stream); } \
    cudaError_t cudaMallocFromPoolAsync##suffix(void **p, size_t size, cudaMemPool_t pool, cudaStream_t stream) \
    { return DRIVER(cuMemAllocFromPoolAsync, , P, size, pool, stream); } \
    cudaError_t cudaFreeAsync##suffix(void *p, cudaStream_t stream) { return DRIVER(cuMemFreeAsync, , (size_t)p, stream); }
ORDERED()
ORDERED(_ptsz)
cudaError_t cudaMemPoolImportPointer(void **p, cudaMemPool_t pool, struct cudaMemPoolPtrExportData *data)
{
    return DRIVER(cuMemPoolImportPointer, , P, pool, (CUmemPoolPtrExportData *)data);
}
cudaError_t cudaIpcOpenMemHandle(void **p, cudaIpcMemHandle_t theirs, unsigned flags)
{
    CUipcMemHandle handle;
    memcpy(&handle, &theirs, sizeof handle);
    return DRIVER(cuIpcOpenMemHandle, _v2, P, handle, flags);
}
cudaError_t cudaIpcCloseMemHandle(void *p) { return DRIVER(cuIpcCloseMemHandle, , (size_t)p); }
#define ARRAY(e) &(CUDA_ARRAY3D_DESCRIPTOR){e.width, e.height, e.depth, CU_AD_FORMAT_FLOAT, (c->x + c->y + c->z + c->w) / 32}
cudaError_t cudaMalloc3DArray(cudaArray_t *a, const struct cudaChannelFormatDesc *c, struct cudaExtent e, unsigned flags)
{
    return DRIVER(cuArray3DCreate, _v2, (CUarray *)a, ARRAY(e));
}
cudaError_t cudaMallocArray(cudaArray_t *a, const struct cudaChannelFormatDesc *c, size_t width, size_t height, unsigned flags)
{
    return cudaMalloc3DArray(a, c, (struct cudaExtent){width, height}, flags);
}
cudaError_t cudaMallocMipmappedArray(cudaMipmappedArray_t *a, const struct cudaChannelFormatDesc *c, struct cudaExtent e, unsigned levels, unsigned flags)
{
    return DRIVER(cuMipmappedArrayCreate, , (CUmipmappedArray *)a, ARRAY(e), levels);
}
cudaError_t cudaFreeArray(cudaArray_t a) { return DRIVER(cuArrayDestroy, , (CUarray)a); }
cudaError_t cudaFreeMipmappedArray(cudaMipmappedArray_t a) { return DRIVER(cuMipmappedArrayDestroy, , (CUmipmappedArray)a); }
cudaError_t cudaDeviceReset(void) { return DRIVER(cuDevicePrimaryCtxReset, _v2, 0); }
