// flags: -nostartfiles -fno-builtin
#include <stddef.h>

static char arena[1 << 20];
void *volatile block;

__attribute__((noipa)) void *mallocx(size_t size, int flags)
{
    block = arena + flags;
    return size < sizeof arena ? block : NULL;
}

__attribute__((constructor)) static void start(void) { block = mallocx(743001, 0); }
