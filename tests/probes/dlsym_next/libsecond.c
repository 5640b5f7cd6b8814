#include "common.h"
#include <stddef.h>

int stage(void)
{
    if (dlsym(RTLD_NEXT, "stage"))
        return -1;
    void *(*alloc)(size_t) = (void *(*)(size_t))dlsym(RTLD_NEXT, "malloc");
    kept = alloc ? alloc(703091) : NULL;
    return kept ? 2 : 0;
}
