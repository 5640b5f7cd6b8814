/* Allocates 7401 bytes from under 2,000 frames. */
#include "common.h"

__attribute__((noipa)) static void descend(int depth)
{
    if (depth)
        descend(depth - 1);
    else
        kept = malloc(7401);
    __asm__ volatile("");
}

int main(void)
{
    descend(2000);
    return 0;
}
