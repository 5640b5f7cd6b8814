/* Allocates 7701 bytes, prints "ready", and waits for a file named "go". Then it fills its ring many
 * times over, allocates 7702 bytes and prints "done". With an argument it first becomes a daemon. */
#include "common.h"

int main(int argc, char **argv)
{
    CHECK(argc == 1 || !daemon(1, 1), "no daemon");
    alarm(120);
    kept = malloc(7701);
    dprintf(1, "ready\n");
    while (access("go", F_OK))
        usleep(1000);
    churn(200000);
    kept = malloc(7702);
    dprintf(1, "done\n");
    return 0;
}
