/* Holds a steady number of 4 KiB blocks, and then replaces the oldest many times.
 * usage: steady_heap BLOCKS REPLACEMENTS */
#include <stdlib.h>

static void *volatile blocks[1 << 16];

int main(int argc, char **argv) {
    int held = atoi(argv[1]), replacements = atoi(argv[2]);
    for (int i = 0; i < held + replacements; i++) {
        free(blocks[i % held]);
        blocks[i % held] = malloc(4096);
    }
}
