/* Calls the less usual functions of the allocator that is named in the argument, and is preloaded. For each new block it
 * prints the function and the size, and then frees the block. No two sizes are the same. */
#include "common.h"

/* Every parameter is a pointer or an integer, so one type does for all the functions. */
static size_t call(const char *name, size_t a[6])
{
    size_t (*function)(size_t, size_t, size_t, size_t, size_t, size_t) = symbol_of(dlopen(NULL, RTLD_NOW), name);
    return function(a[0], a[1], a[2], a[3], a[4], a[5]);
}
#define CALL(name, ...) call(#name, (size_t[6]){__VA_ARGS__})
#define NEW(name, ...) finish(#name, CALL(name, __VA_ARGS__))
#define OLD ((size_t)malloc(24))

static size_t size = 5000;

static void report(const char *name)
{
    printf("%s %zu\n", name, size);
    size += 64;
}

static void finish(const char *name, size_t block)
{
    CHECK(block, "no block");
    report(name);
    CALL(free, block);
}

/* A string that takes `size` bytes, in units of this many. */
static size_t text(size_t unit)
{
    static char bytes[16384] __attribute__((aligned(2)));
    memset(bytes, 0, sizeof bytes);
    return (size_t)memset(bytes, 'x', size - unit);
}

static void mimalloc(void)
{
    size_t heap = CALL(mi_heap_new, 0);
    NEW(mi_calloc_aligned_at, size / 4, 4, 64, 8);
    NEW(mi_realloc_aligned_at, OLD, size, 64, 8);
    NEW(mi_rezalloc_aligned_at, OLD, size, 64, 8);
    NEW(mi_recalloc_aligned, OLD, size / 4, 4, 64);
    NEW(mi_recalloc_aligned_at, OLD, size / 4, 4, 64, 8);
    NEW(mi_aligned_recalloc, OLD, size / 4, 4, 64);
    NEW(mi_aligned_offset_recalloc, OLD, size / 4, 4, 64, 8);
    NEW(mi_new_reallocn, OLD, size / 4, 4);
    NEW(mi_reallocf, OLD, size);
    NEW(mi_heap_alloc_new, heap, size);
    NEW(mi_heap_alloc_new_n, heap, size / 4, 4);
    NEW(mi_heap_malloc_aligned_at, heap, size, 64, 8);
    NEW(mi_heap_zalloc_aligned_at, heap, size, 64, 8);
    NEW(mi_heap_calloc_aligned_at, heap, size / 4, 4, 64, 8);
    NEW(mi_heap_realloc_aligned_at, heap, OLD, size, 64, 8);
    NEW(mi_heap_rezalloc_aligned, heap, OLD, size, 64);
    NEW(mi_heap_rezalloc_aligned_at, heap, OLD, size, 64, 8);
    NEW(mi_heap_reallocf, heap, OLD, size);
    NEW(mi_heap_reallocn, heap, OLD, size / 4, 4);
    NEW(mi_heap_recalloc, heap, OLD, size / 4, 4);
    NEW(mi_heap_recalloc_aligned, heap, OLD, size / 4, 4, 64);
    NEW(mi_heap_recalloc_aligned_at, heap, OLD, size / 4, 4, 64, 8);
    NEW(mi_mbsdup, text(1));
    NEW(mi_wcsdup, text(2));
    NEW(mi_expand, (size_t)malloc(size + 1), size);
    NEW(mi__expand, (size_t)malloc(size + 1), size);

    size_t block = OLD;
    CHECK(!(int)CALL(mi_reallocarr, (size_t)&block, size / 4, 4), "no block");
    finish("mi_reallocarr", block);

    static char variable[16384];
    snprintf(variable, sizeof variable, "LONG=%.16000s", (char *)text(1));
    putenv(variable);
    CHECK(!(int)CALL(mi_dupenv_s, (size_t)&block, 0, (size_t) "LONG"), "no copy");
    /* This and the next two are seen where they call another function. */
    finish("mi_strdup", block);

    size = sizeof "/dev/null";
    CALL(free, CALL(mi_realpath, (size_t) "/dev/../dev/null", 0));
    report("mi_heap_strdup");
    size = sizeof "/dev";
    CALL(free, CALL(mi_heap_realpath, heap, (size_t) "/dev/.", 0));
    report("mi_heap_strdup");

    /* These allocate nothing, and do not fail for lack of memory. */
    CHECK(CALL(mi_realpath, (size_t) "/dev", text(1)) && !CALL(mi_realpath, (size_t) "/dev/null/no", 0), "wrong path");
    CHECK(!(int)CALL(mi_dupenv_s, (size_t)&block, 0, (size_t) "NOT SET") && !block, "it is set");
    block = OLD;
    CHECK(!CALL(mi_expand, block, 1 << 20), "it has grown");
    /* This one fails, and frees the block all the same. */
    CHECK(!CALL(mi_reallocf, block, (size_t)-1 / 2), "it has grown");
    CALL(mi_heap_delete, heap);
}

int main(int argc, char **argv)
{
    if (!strcmp(argv[1], "mimalloc")) {
        mimalloc();
    } else if (!strcmp(argv[1], "destroy")) {
        size_t heap = CALL(mi_heap_new, 0);
        CALL(mi_heap_malloc, heap, size);
        CALL(mi_heap_destroy, heap);
    } else {
        size_t block = CALL(mallocx, size - 1, 0);
        CHECK(CALL(xallocx, block, size, 0, 0) >= size && CALL(xallocx, block, 1 << 20, 0, 0) < 1 << 20, "wrong size");
        finish("xallocx", block);
    }
    return 0;
}
