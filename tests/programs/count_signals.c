/* Prints "ready", and then each signal that it gets with its value, until SIGTERM. Real-time signals
 * queue, so one that is sent twice shows twice. */
#include "common.h"
#include <signal.h>

int main(void)
{
    sigset_t all;
    siginfo_t info = {0};
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    dprintf(1, "ready\n");
    while (info.si_signo != SIGTERM)
        if (sigwaitinfo(&all, &info) > 0)
            dprintf(1, "%d:%d\n", info.si_signo, info.si_code == SI_QUEUE ? info.si_int : 0);
    return 42;
}
