// Makes heap calls that fail, move a block or do nothing, between two marks.
// flags: -fno-builtin -fno-allocation-dce -Wno-alloc-size-larger-than -Wno-use-after-free
#include "common.h"
#include <new>

int main()
{
    const size_t huge = 1UL << 60;
    void *block = malloc(7101), *unused;
    free(nullptr);
    CHECK(!malloc(huge) && !calloc(huge, 2) && !realloc(block, huge + 1), "a huge block");
    CHECK(posix_memalign(&unused, 3, 7102), "a bad alignment");
    block = realloc(block, 7103);
    CHECK(!realloc(block, 0), "a block of no size");
    try {
        kept = operator new(huge + 2);
    } catch (const std::bad_alloc &) {
        kept = malloc(7104);
    }
}
