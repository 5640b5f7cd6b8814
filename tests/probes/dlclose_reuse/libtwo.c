#include "common.h"

static int calls;

int work(int mark)
{
    kept = malloc(mark ? 706956 : 64);
    free(kept);
    return 200 + calls++;
}
