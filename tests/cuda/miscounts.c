/* Does what is easy to count wrongly. Only 1 MiB is this process's device memory, which it leaks, and one call runs out. */
#include "api.h"

static void from_pool(CUmemoryPool pool, size_t size)
{
    CUdeviceptr block;
    OK(cuMemAllocFromPoolAsync(&block, size, pool, NULL)); OK(cuMemFreeAsync(block, NULL));
}

static void *freed_at_exit;
static void clean_up(void) { OK(cudaFreeHost(freed_at_exit)); }

int main(void)
{
    void *leaked, *theirs;
    CUmemoryPool pool;
    CUmemGenericAllocationHandle handle;
    OK(cudaMalloc(&leaked, 1 << 20));
    OK(cudaMallocHost(&freed_at_exit, 1000)); atexit(clean_up);

    OK(cuMemPoolCreate(&pool, &(CUmemPoolProps){CU_MEM_ALLOCATION_TYPE_PINNED, .location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA}));
    from_pool(pool, 2 << 20);
    OK(cuMemGetDefaultMemPool(&pool, &(CUmemLocation){CU_MEM_LOCATION_TYPE_NONE}, CU_MEM_ALLOCATION_TYPE_MANAGED));
    from_pool(pool, 3 << 20);
    from_pool(UNSEEN_HOST_POOL, 4 << 20);
    OK(cudaIpcOpenMemHandle(&theirs, (cudaIpcMemHandle_t){{[0] = 3, [63] = 44}}, 1));

    CUmemAllocationProp fabric = {CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_FABRIC, {CU_MEM_LOCATION_TYPE_DEVICE}};
    CHECK(cuMemCreate(&handle, 2 << 20, &fabric, 0) == CUDA_ERROR_NOT_PERMITTED, "the probe succeeds");
    CHECK(cudaMalloc(&theirs, 1ul << 40) == cudaErrorMemoryAllocation, "a terabyte is there");
}
