/* Has a known peak, heap leak and mapping leak, each from a function of its own. */
#include "common.h"

static inline __attribute__((always_inline)) void *make_record(void)
{
    return malloc(100000); // the inlined call
}

__attribute__((noipa)) static void lose_records(void)
{
    for (int i = 0; i < 30; i++)
        kept = make_record();
}

__attribute__((noipa)) static void spike(void)
{
    kept = malloc(50000000);
    free(kept);
}

__attribute__((noipa)) static void lose_pages(void)
{
    char *range = map_anonymous(10 << 20);
    munmap(range + (1 << 20), (2 << 20) - 100);
    madvise(range, 1 << 20, MADV_DONTNEED);
    mprotect(range, 8192, PROT_READ);
    kept = mremap(range + (3 << 20), 7 << 20, 8 << 20, MREMAP_MAYMOVE);
}

int main(void)
{
    spike();
    lose_records();
    lose_pages();
    return 0;
}
