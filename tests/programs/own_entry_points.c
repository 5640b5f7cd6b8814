/* Allocates 7201 bytes with the function named first, and frees them with the second. */
#include "common.h"

int main(int argc, char **argv)
{
    void *(*allocate)(size_t, int) = symbol_of(dlopen(NULL, RTLD_NOW), argv[1]);
    void (*release)(void *, int) = symbol_of(dlopen(NULL, RTLD_NOW), argv[2]);
    release(allocate(7201, 0), 0);
    return 0;
}
