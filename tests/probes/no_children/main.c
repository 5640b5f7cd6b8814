/* Looks for children, descriptors and variables that it did not make. A tool must add none. */
// expect: malloc 746001
#include "common.h"
#include <errno.h>
#include <fcntl.h>

int main(void)
{
    int lowest = dup(0);
    close(lowest);
    churn(100000);
    kept = malloc(746001);
    CHECK(waitpid(-1, NULL, WNOHANG | __WALL) == -1 && errno == ECHILD, "it has a child");
    CHECK(dup(0) == lowest, "a descriptor was taken");
    CHECK(!getenv("INJECT_HANDOFF"), "it sees the handoff");
    puts("ok");
    return 0;
}
