/* The only pointers to three blocks are in freed blocks and in dead stack. */
// flags: -O0 -Wl,-z,now -Wno-unused-but-set-variable
#include "scrub.h"

/* The pointer lies past the words that an allocator writes into a free block. */
static void via_freed_block(size_t holder_size, size_t size) {
    void **holder = calloc(1, holder_size);
    holder[10] = calloc(1, size);
    free(holder);
}

/* The pointer lies far below anything that later calls overwrite. */
static void via_dead_stack(void) {
    void *volatile slots[32 * 1024];
    slots[0] = calloc(1, 6400);
}

int main(void) {
    via_freed_block(256, 1600);
    via_freed_block(20000, 3200);
    via_dead_stack();
    scrub();
}
