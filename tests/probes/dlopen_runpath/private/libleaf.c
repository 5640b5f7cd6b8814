#include "common.h"

int leaf(void)
{
    kept = malloc(701314);
    return kept ? 41 : 0;
}
