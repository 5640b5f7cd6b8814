#include "common.h"

static int calls;

int work(int mark)
{
    kept = malloc(mark ? 706645 : 64);
    free(kept);
    return 100 + calls++;
}
