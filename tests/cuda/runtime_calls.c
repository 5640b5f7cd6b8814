/* Calls every entry point of the runtime that is hooked. */
#include "api.h"

int main(void)
{
    void *p;
    size_t pitch;
    struct cudaPitchedPtr pitched;
    struct cudaChannelFormatDesc two = {32, 32, 0, 0, cudaChannelFormatKindFloat};
    cudaArray_t array;
    cudaMipmappedArray_t levels;
    OK(cudaMalloc(&p, 1000)); OK(cudaFree(p));
    OK(cudaMalloc(&p, 0)); OK(cudaFree(p));
    OK(cudaMallocPitch(&p, &pitch, 100, 7)); OK(cudaFree(p));
    OK(cudaMalloc3D(&pitched, (struct cudaExtent){600, 5, 3})); OK(cudaFree(pitched.ptr));
    OK(cudaMallocManaged(&p, 1001, cudaMemAttachGlobal)); OK(cudaFree(p));
    OK(cudaMallocHost(&p, 1002)); OK(cudaFreeHost(p));
    OK(cudaHostAlloc(&p, 1003, 0)); OK(cudaFreeHost(p));
    OK(cudaHostRegister(&two, 20, 0)); OK(cudaHostUnregister(&two));
    OK(cudaMallocAsync(&p, 2001, STREAM)); OK(cudaFreeAsync(p, STREAM));
    OK(cudaMallocAsync(&p, 2002, CAPTURED_STREAM));
    OK(cudaMallocAsync_ptsz(&p, 2003, NULL)); OK(cudaFreeAsync_ptsz(p, NULL));
    OK(cudaMallocFromPoolAsync(&p, 2004, POOL, NULL)); OK(cudaFree(p));
    OK(cudaMallocFromPoolAsync_ptsz(&p, 2005, POOL, NULL)); OK(cudaFree(p));
    OK(cudaMemPoolImportPointer(&p, POOL, &(struct cudaMemPoolPtrExportData){{[63] = 9}})); OK(cudaFree(p));
    OK(cudaIpcOpenMemHandle(&p, (cudaIpcMemHandle_t){{[0] = 3, [63] = 44}}, 1)); OK(cudaIpcCloseMemHandle(p));
    OK(cudaMallocArray(&array, &two, 30, 7, 0)); OK(cudaFreeArray(array));
    OK(cudaMalloc3DArray(&array, &two, (struct cudaExtent){9, 7, 5}, 0)); OK(cudaFreeArray(array));
    OK(cudaMallocMipmappedArray(&levels, &two, (struct cudaExtent){16, 8, 2}, 3, 0)); OK(cudaFreeMipmappedArray(levels));
    OK(cudaMalloc(&p, 3000)); OK(cudaDeviceReset());
}
