/* Holds a large block, allocates 7801 bytes, and at once ends in the way that its argument names. */
#include "common.h"
#include <signal.h>
#include <sys/resource.h>

__attribute__((noipa)) static void hoard(void) { kept = malloc(200000000); }

int main(int argc, char **argv)
{
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    hoard();
    churn(100000);
    kept = malloc(7801);
    if (!strcmp(argv[1], "kill"))
        raise(SIGKILL);
    if (!strcmp(argv[1], "kill_group"))
        kill(0, SIGKILL);
    if (!strcmp(argv[1], "segv"))
        *(volatile int *)NULL = 0;
    if (!strcmp(argv[1], "abort"))
        abort();
    _exit(7);
}
