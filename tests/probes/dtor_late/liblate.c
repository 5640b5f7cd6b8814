#include "common.h"

volatile int destructor_ran;

__attribute__((destructor)) static void finish(void)
{
    kept = malloc(710199);
    destructor_ran += kept != NULL;
    free(kept);
}
