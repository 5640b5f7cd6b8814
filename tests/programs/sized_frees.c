/* Has the two frees of C23, which glibc gained late, and uses each once. */
// flags: -fno-builtin
#include "common.h"

static volatile size_t freed;

__attribute__((noipa)) void free_sized(void *block, size_t size)
{
    free(block);
    freed += size;
}

__attribute__((noipa)) void free_aligned_sized(void *block, size_t alignment, size_t size) { free_sized(block, size); }

int main(void)
{
    free_sized(malloc(7301), 7301);
    free_aligned_sized(aligned_alloc(64, 7360), 64, 7360);
    return freed != 7301 + 7360;
}
