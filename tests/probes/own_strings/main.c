/* Replaces libc's string functions with ones that need its constructor to have run, as a sanitizer
 * does. A tool must not call them, from its start-up or from within malloc. */
// flags: -rdynamic -fno-builtin -fno-tree-loop-distribute-patterns
// expect: malloc 748001
#include "common.h"

static volatile int allowed;

static void require_permission(void)
{
    if (!allowed)
        __builtin_trap();
}

void *memmove(void *to, const void *from, size_t size)
{
    require_permission();
    for (size_t i = 0; i < size; i++) {
        size_t at = to < from ? i : size - 1 - i;
        ((char *)to)[at] = ((const char *)from)[at];
    }
    return to;
}

void *memcpy(void *to, const void *from, size_t size) { return memmove(to, from, size); }

size_t strlen(const char *text)
{
    require_permission();
    return strchr(text, 0) - text;
}

int main(void)
{
    churn(100000);
    kept = malloc(748001);
    allowed = 1;
    puts("ok");
    allowed = 0;
    return 0;
}
