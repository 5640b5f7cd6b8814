/* Grows a mapping with mremap and then moves it to a chosen address. A tool must pass on the
 * optional fifth argument, which names that address. */
// expect: mmap 2977792
#include "common.h"
#include <errno.h>

int main(void)
{
    const size_t small = 2977792, large = 2 * small;
    char *target = mmap(NULL, large, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *p = mmap(NULL, small, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(target != MAP_FAILED && p != MAP_FAILED, "mmap failed");
    strcpy(p + small - 16, "carried along");
    p = mremap(p, small, large, MREMAP_MAYMOVE);
    CHECK(p != MAP_FAILED, "growing: %s", strerror(errno));
    p = mremap(p, large, large, MREMAP_MAYMOVE | MREMAP_FIXED, target);
    CHECK(p != MAP_FAILED, "moving: %s", strerror(errno));
    CHECK(p == target, "moved to %p, not %p", p, target);
    CHECK(!strcmp(p + small - 16, "carried along"), "contents changed");
    CHECK(!munmap(p, large), "munmap failed");
    puts("ok");
    return 0;
}
