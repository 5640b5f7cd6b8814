// Holds three blocks at once and leaves one, which with an argument goes in a device reset.
#include <cstdio>

int main(int argc, char **)
{
    void *kept, *plain, *ordered;
    const size_t mib = 1 << 20;
    if (cudaMalloc(&kept, 8 * mib) || cudaMalloc(&plain, 64 * mib) || cudaMallocAsync(&ordered, 32 * mib, 0) ||
        cudaFreeAsync(ordered, 0) || cudaFree(plain) || cudaDeviceSynchronize() || (argc > 1 && cudaDeviceReset()))
        return fprintf(stderr, "%s\n", cudaGetErrorString(cudaGetLastError())), 1;
    printf("{\"space\": \"device\", \"peak_bytes\": %zu, \"leaked_bytes\": %zu}\n", 104 * mib, argc > 1 ? 0 : 8 * mib);
}
