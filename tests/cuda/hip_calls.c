/* Calls every entry point of HIP that is hooked, and leaks 3,001 bytes on device 0. */
#include "hip.h"

static void *p, *q;

static void plain(void)
{
    size_t pitch;
    hipPitchedPtr pitched;
    OK(hipMalloc(&p, 5ul << 30)); OK(hipFree(p));
    OK(hipMalloc(&p, 0)); OK(hipFree(p));
    OK(hipExtMallocWithFlags(&p, 1001, hipDeviceMallocFinegrained)); OK(hipFree(p));
    OK(hipMallocPitch(&p, &pitch, 100, 7)); OK(hipFree(p));
    OK(hipMemAllocPitch(&p, &pitch, 300, 3, 4)); OK(hipFree(p));
    OK(hipMalloc3D(&pitched, (hipExtent){600, 5, 3})); OK(hipFree(pitched.ptr));
    OK(hipMallocManaged(&p, 1002, hipMemAttachGlobal)); OK(hipFree(p));
    OK(hipHostMalloc(&p, 1003, 0)); OK(hipHostFree(p));
    OK(hipHostAlloc(&p, 1004, 0)); OK(hipFreeHost(p));
    OK(hipMallocHost(&p, 1005)); OK(hipHostFree(p));
    OK(hipMemAllocHost(&p, 1006)); OK(hipHostFree(p));
    OK(hipHostRegister(&pitched, 16, 0)); OK(hipHostUnregister(&pitched));
}

static void ordered_and_shared(void)
{
    hipMemPool_t made, given;
    OK(hipMallocAsync(&p, 2001, STREAM_OF_DEVICE_1));
    OK(hipMallocAsync(&q, 2002, CAPTURED_STREAM)); OK(hipFreeAsync(p, CAPTURED_STREAM));
    OK(hipFreeAsync(p, NULL));
    OK(hipMemPoolCreate(&made, &(hipMemPoolProps){hipMemAllocationTypePinned, .location = {hipMemLocationTypeDevice, 1}}));
    OK(hipMallocFromPoolAsync(&p, 2003, made, NULL)); OK(hipFree(p));
    OK(hipDeviceGetDefaultMemPool(&given, 1));
    OK(hipMallocFromPoolAsync(&p, 2004, given, NULL)); OK(hipFree(p));
    OK(hipMemPoolImportPointer(&p, made, &(hipMemPoolPtrExportData){{[63] = 9}})); OK(hipFree(p));
    OK(hipIpcOpenMemHandle(&p, (hipIpcMemHandle_t){{[63] = 44}}, 1)); OK(hipIpcCloseMemHandle(p));
}

static void virtual_memory(void)
{
    hipMemAllocationProp properties = {.type = hipMemAllocationTypePinned, .location = {hipMemLocationTypeDevice, 1}};
    hipMemGenericAllocationHandle_t handle, again;
    OK(hipMemCreate(&handle, 2 << 20, &properties, 0));
    OK(hipMemMap(&p, 2 << 20, 0, handle, 0)); OK(hipMemRetainAllocationHandle(&again, &p));
    OK(hipMemRelease(handle)); OK(hipMemRelease(again)); OK(hipMemUnmap(&p, 2 << 20));
    OK(hipMemCreate(&handle, 4 << 20, &properties, 0)); OK(hipMemRelease(handle));
    properties.requestedHandleType = hipMemHandleTypeWin32;
    CHECK(hipMemCreate(&handle, 2 << 20, &properties, 0) == hipErrorNotSupported, "the probe succeeds");
}

static void arrays(void)
{
    hipChannelFormatDesc two = {32, 32, 0, 0, hipChannelFormatKindFloat};
    hipArray_t array;
    hipMipmappedArray_t levels;
    OK(hipArrayCreate(&array, &(HIP_ARRAY_DESCRIPTOR){30, 7, HIP_AD_FORMAT_FLOAT, 4})); OK(hipArrayDestroy(array));
    OK(hipArray3DCreate(&array, &(HIP_ARRAY3D_DESCRIPTOR){9, 7, 5, HIP_AD_FORMAT_FLOAT, 1})); OK(hipArrayDestroy(array));
    OK(hipMipmappedArrayCreate(&levels, &(HIP_ARRAY3D_DESCRIPTOR){16, 8, 2, HIP_AD_FORMAT_FLOAT, 4}, 3)); OK(hipMipmappedArrayDestroy(levels));
    OK(hipMallocArray(&array, &two, 30, 7, 0)); OK(hipFreeArray(array));
    OK(hipMalloc3DArray(&array, &two, (hipExtent){9, 7, 5}, 0)); OK(hipFreeArray(array));
    OK(hipMallocMipmappedArray(&levels, &two, (hipExtent){16, 8, 2}, 3, 0)); OK(hipFreeMipmappedArray(levels));
}

int main(void)
{
    plain(), ordered_and_shared(), virtual_memory(), arrays();
    OK(hipMalloc(&p, 3001));
    OK(hipSetDevice(1)); OK(hipMalloc(&p, 3002)); OK(hipDeviceReset());
    CHECK(hipMalloc(&p, 1ul << 40) == hipErrorOutOfMemory, "a terabyte is there");
    CHECK(hipGetLastError() == hipErrorOutOfMemory, "the last error is lost");
}
