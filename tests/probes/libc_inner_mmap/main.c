/* Makes libc map memory for itself, for a large block and for a thread's stack; these calls pass no
 * GOT. A tool must see them (lengths are for 4 KiB pages) and leave such blocks mapped directly. */
// expect: mmap 3039232
// expect: mmap 3043328
#include "common.h"
#include <malloc.h>

#if !__GLIBC_PREREQ(2, 33)
#define mallinfo2 mallinfo
#endif

static void *run(void *arg) { return arg; }

int main(void)
{
    mallopt(M_MMAP_THRESHOLD, 128 << 10);
    size_t before = mallinfo2().hblkhd;
    kept = malloc(3039232 - 64);
    CHECK(kept && mallinfo2().hblkhd >= before + 3039232, "the large block was not mapped directly");
    free(kept);

    pthread_attr_t attr;
    pthread_t t;
    pthread_attr_init(&attr);
    pthread_attr_setguardsize(&attr, 0);
    pthread_attr_setstacksize(&attr, 3043328);
    CHECK(!pthread_create(&t, &attr, run, NULL), "no thread");
    pthread_join(t, NULL);
    puts("ok");
    return 0;
}
