// Allocates 7001 bytes three times, from a function that is inlined into a static one.
#include <stdlib.h>

void *volatile kept;

static inline __attribute__((always_inline)) void take_from_pool(size_t size) { kept = malloc(size); }

__attribute__((noipa)) static void make_entry(void) {
    // Assembler labels are symbols too, of size 0.
    __asm__ volatile("plain_label:\n.type typed_label, %%function\ntyped_label:" ::: "memory");
    take_from_pool(7001);
}

__attribute__((noipa)) void fill_table(void) {
    for (int entry = 0; entry < 3; entry++) make_entry();
    kept = NULL;
}

int main(void) { fill_table(); }
