/* Asks for more than there is, and prints the error. */
#include "api.h"

static __attribute__((noinline)) int load_weights(void) { void *p; return cudaMalloc(&p, 6ul << 30) * 1000; }
static __attribute__((noinline)) int make_batch(void) { void *p; return -cudaMalloc(&p, 3ul << 30); }

int main(void)
{
    int first = load_weights() / 1000;
    dprintf(1, "errors %d %d\n", first, -make_batch());
}
