/* A linked library's constructor starts threads that map and allocate without pause, so they are
 * running when a preloaded library sets up. A tool must patch live code safely and see them after. */
// flags: -lworkers
// expect: malloc 752847
#include "common.h"

int stop_workers(void);

int main(void)
{
    usleep(5000);
    int failures = stop_workers();
    CHECK(!failures, "%d failures in the early threads", failures);
    puts("ok");
    return 0;
}
