/* Two libraries define one function and the first finds the second with dlsym(RTLD_NEXT); the
 * marker goes through a malloc found the same way. A tool must keep "next" relative to the caller. */
// flags: -lfirst -lsecond
// expect: malloc 703091
#include "common.h"

int stage(void);

int main(void)
{
    int got = stage();
    CHECK(got == 12, "chain gave %d, not 12 (-1: none next, -2: found itself, 9: one too many)", got);
    puts("ok");
    return 0;
}
