/* Uses the rarer allocation calls and their edge cases; the marker is made inside libc, by strdup.
 * A tool must offer every one of them with glibc's alignment, results and refusals. */
// flags: -fno-builtin
// expect: malloc 749293
#include "common.h"
#include <errno.h>
#include <malloc.h>
#include <stdint.h>

static volatile size_t huge = SIZE_MAX / 2;

static void aligned(void *p, size_t to, const char *who)
{
    kept = p;
    CHECK(kept && (uintptr_t)kept % to == 0, "%s gave %p", who, kept);
    CHECK(malloc_usable_size(p) >= 256, "%s: usable size too small", who);
    memset(p, 1, malloc_usable_size(p));
    free(kept);
}

int main(void)
{
    size_t page = sysconf(_SC_PAGESIZE);
    void *p = NULL;
    aligned(malloc(256), 16, "malloc");
    aligned(memalign(512, 256), 512, "memalign");
    aligned(aligned_alloc(256, 256), 256, "aligned_alloc");
    aligned(valloc(256), page, "valloc");
    aligned(pvalloc(256), page, "pvalloc");
    aligned(reallocarray(NULL, 16, 16), 16, "reallocarray");
    CHECK(posix_memalign(&p, 8192, 256) == 0, "posix_memalign failed");
    aligned(p, 8192, "posix_memalign");
    CHECK(posix_memalign(&p, 24, 256) == EINVAL, "a bad alignment was accepted");
    CHECK(!(kept = calloc(huge, 4)), "calloc overflow was accepted");
    CHECK(!(kept = reallocarray(NULL, huge, 4)), "reallocarray overflow was accepted");
    CHECK((kept = malloc(0)), "malloc(0) gave no block");
    CHECK(!realloc(kept, huge), "an impossible realloc succeeded");
    CHECK(!(kept = realloc(kept, 0)), "realloc to 0 gave a block");

    static char text[749293];
    memset(text, 'x', sizeof text - 1);
    kept = strdup(text);
    CHECK(kept && !strcmp(kept, text), "strdup failed");
    puts("ok");
    return 0;
}
