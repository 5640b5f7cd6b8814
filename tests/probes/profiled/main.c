/* Built for gprof, so it has its own __gmon_start__ and a profiling timer. A tool must leave both
 * working, and go on seeing libraries load. */
// flags: -pg
// expect: malloc 744001
#include "common.h"
#include <sys/time.h>

int main(void)
{
    struct itimerval timer;
    CHECK(!getitimer(ITIMER_PROF, &timer) && timer.it_interval.tv_usec, "profiling did not start");
    churn(500000);
    kept = ((void *(*)(size_t))symbol_of(dlopen("libstdc++.so.6", RTLD_NOW), "_Znwm"))(744001);
    puts("ok");
    return 0;
}
