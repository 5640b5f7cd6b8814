// Makes each heap call once, with a size from 7001 up, and frees the block. Prints the names that the
// two events should have.
// flags: -std=c++17 -fno-builtin -fno-allocation-dce -Wno-mismatched-new-delete
#include "common.h"
#include <malloc.h>
#include <new>

static size_t size = 7000;
static void *block;

#define PAIR(made_by, make, freed_by, release) \
    do { size++; kept = block = (make); release; printf("%s,%s\n", made_by, freed_by); } while (0)
#define C_PAIR(function, ...) PAIR(#function, function(__VA_ARGS__), "free", free(block))
#define CXX_PAIRS(new_, delete_) \
    PAIR(#new_, new_(size), #delete_, delete_(block)); \
    PAIR(#new_, new_(size), #delete_, delete_(block, size)); \
    PAIR(#new_, new_(size, std::nothrow), #delete_, delete_(block, std::nothrow)); \
    PAIR(#new_, new_(size, wide), #delete_, delete_(block, wide)); \
    PAIR(#new_, new_(size, wide), #delete_, delete_(block, size, wide)); \
    PAIR(#new_, new_(size, wide, std::nothrow), #delete_, delete_(block, wide, std::nothrow))

int main()
{
    const std::align_val_t wide{64};
    C_PAIR(malloc, size);
    C_PAIR(calloc, size, 1);
    C_PAIR(realloc, nullptr, size);
    C_PAIR(reallocarray, nullptr, 1, size);
    C_PAIR(aligned_alloc, 64, size);
    C_PAIR(memalign, 64, size);
    C_PAIR(valloc, size);
    PAIR("posix_memalign", posix_memalign(&block, 64, size) ? nullptr : block, "free", free(block));
    CXX_PAIRS(operator new, operator delete);
    CXX_PAIRS(operator new[], operator delete[]);
#ifdef WITH_PVALLOC
    C_PAIR(pvalloc, size);
#endif
}
