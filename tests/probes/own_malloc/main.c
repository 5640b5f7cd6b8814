/* The program defines the malloc family itself, so its definitions beat any preloaded ones. A tool
 * must keep every caller, libc included, on that allocator, and should still see its calls. */
// flags: -fno-builtin -fno-inline
// expect: malloc 742185
#include "common.h"
#include <errno.h>
#include <malloc.h>
#include <stdatomic.h>
#include <stdint.h>

enum { ARENA = 256 << 20 };
static char arena[ARENA];
static atomic_size_t used;
static atomic_int foreign;

static int ours(const void *p) { return (uintptr_t)p - (uintptr_t)arena < ARENA; }

void *memalign(size_t align, size_t size)
{
    if (align < 16)
        align = 16;
    size_t span = size + align + 16, at;
    if (size > ARENA || align > ARENA || (at = atomic_fetch_add(&used, span)) + span > ARENA) {
        errno = ENOMEM;
        return NULL;
    }
    size_t *p = (size_t *)(((uintptr_t)arena + at + 16 + align - 1) & ~(align - 1));
    p[-1] = size;
    return p;
}

void *malloc(size_t size) { return memalign(16, size); }
void *aligned_alloc(size_t align, size_t size) { return memalign(align, size); }
size_t malloc_usable_size(void *p) { return p ? ((size_t *)p)[-1] : 0; }
void free(void *p) { foreign += p && !ours(p); }

int posix_memalign(void **out, size_t align, size_t size)
{
    return (*out = memalign(align, size)) ? 0 : ENOMEM;
}

void *calloc(size_t count, size_t size)
{
    size_t total;
    return memalign(16, __builtin_mul_overflow(count, size, &total) ? SIZE_MAX : total);
}

void *realloc(void *old, size_t size)
{
    size_t had = ours(old) ? malloc_usable_size(old) : 0;
    void *p = memalign(16, size);
    if (p && had)
        memcpy(p, old, had < size ? had : size);
    free(old);
    return p;
}

int main(void)
{
    char *text = NULL;
    kept = malloc(742185);
    CHECK(ours(kept), "malloc went to another allocator");
    CHECK(asprintf(&text, "%600d", 1) == 600 && ours(text), "libc used another allocator");
    free(text);
    CHECK(!foreign, "%d foreign blocks were freed here", (int)foreign);
    puts("ok");
    return 0;
}
