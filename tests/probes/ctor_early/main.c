/* Allocates in .preinit_array and in a linked library's constructor, both of which run before a
 * preloaded library's constructor. A tool must serve and record calls that come before its set-up. */
// flags: -learly
// expect: malloc 708422
// expect: malloc 708733
#include "common.h"

extern char *volatile early_block;

static void first_of_all(void) { kept = malloc(708422); }
__attribute__((section(".preinit_array"), used)) static void (*const entry)(void) = first_of_all;

int main(void)
{
    CHECK(kept, "no block from .preinit_array");
    CHECK(early_block, "no block from the constructor");
    char *grown = realloc(early_block, 900000);
    CHECK(grown && !strcmp(grown, "early"), "early block did not survive realloc");
    free(grown);
    free(kept);
    puts("ok");
    return 0;
}
