/* Allocates and at once leaves through _exit, so no exit handler or destructor runs. A tool must
 * not depend on them to get its last records out. */
// expect: malloc 743962
#include "common.h"

int main(void)
{
    churn(100);
    kept = malloc(743962);
    CHECK(kept, "no block");
    _exit(write(1, "ok\n", 3) == 3 ? 0 : 1);
}
