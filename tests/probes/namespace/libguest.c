#include <stdlib.h>
#include <sys/mman.h>

void *volatile block;

__attribute__((constructor)) static void start(void) { block = malloc(742001); }

void work(void)
{
    free(block);
    block = malloc(742002);
    block = mmap(NULL, 745472, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}
