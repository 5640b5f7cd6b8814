/* Allocates a block through an inlined function, resizes it, and frees it in a child and in the parent. */
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static inline __attribute__((always_inline)) void *inlined(void) { return malloc(7001); }

void *make_block(void) { return inlined(); }

int main(void)
{
    void *block = make_block();
    block = realloc(block, 7002);
    if (fork())
        wait(NULL);
    free(block);
    return 0;
}
