/* Allocates from each of 8,192 call stacks in turn, and does so again and again. Usage: revisits ROUNDS */
#include "common.h"

static volatile long calls;

__attribute__((noipa)) static void descend(int levels)
{
    if (levels == 0) {
        kept = malloc(77);
        free(kept);
    } else {
        descend(levels - 1);
        descend(levels - 1);
    }
    calls++;
}

int main(int argc, char **argv)
{
    CHECK(argc == 2, "usage: revisits ROUNDS");
    for (int rounds = atoi(argv[1]); rounds > 0; rounds--)
        descend(13);
    return 0;
}
