/* A non-PIE program takes the addresses of malloc and free, which makes its PLT entries the
 * official ones. A tool must not loop back through them, and the addresses must agree everywhere. */
// flags: -fno-pie -no-pie -lpeer
// expect: malloc 738631
#include "common.h"

typedef void *(*alloc_fn)(size_t);
alloc_fn library_malloc(void);
void *library_free(void);

int main(void)
{
    alloc_fn volatile mine = malloc;
    void (*volatile release)(void *) = free;
    release(mine(100));
    CHECK(library_malloc() == mine, "malloc is %p in the library, %p here", library_malloc(), mine);
    CHECK(library_free() == (void *)release, "free has two addresses");
    CHECK(dlsym(RTLD_DEFAULT, "malloc") == (void *)mine, "dlsym gives another malloc");
    kept = library_malloc()(738631);
    CHECK(kept, "no block through the pointer");
    release(kept);
    puts("ok");
    return 0;
}
