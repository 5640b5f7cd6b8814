/* Has the allocator grow by brk, by mmap and in a thread's arena, and frees every block. With an argument it leaves 1 MiB mapped. */
#include "common.h"

static void *work(void *unused)
{
    static void *blocks[2000];
    for (int index = 0; index < 2000; index++)
        blocks[index] = malloc(index % 500 ? 1000 : 1 << 20);
    for (int index = 0; index < 2000; index++)
        free(blocks[index]);
    return NULL;
}

int main(int argc, char **argv)
{
    work(NULL);
    in_thread(work, NULL);
    if (argc > 1)
        map_anonymous(1 << 20);
}
