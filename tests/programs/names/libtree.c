#include <stdlib.h>

void *volatile kept;

__attribute__((noipa)) static void advance(void) { kept = malloc(7001); }

void build_tree(void) {
    advance();
    kept = NULL;
}
