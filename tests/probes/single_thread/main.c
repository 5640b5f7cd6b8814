/* Enters a new user namespace, which only a one-thread process may do, and counts its threads. A
 * tool must not add a thread. Where namespaces are not permitted, only the count is checked. */
// expect: malloc 726192
#include "common.h"
#include <errno.h>
#include <sched.h>

int main(void)
{
    churn(20000);
    usleep(20000);
    long threads = status_field("Threads:");
    if (!access("/proc/self/ns/user", F_OK) && unshare(CLONE_NEWUSER))
        CHECK(errno != EINVAL, "unshare(CLONE_NEWUSER) gave EINVAL with %ld threads", threads);
    CHECK(threads == 1, "%ld threads, not 1", threads);
    kept = malloc(726192);
    churn(20000);
    puts("ok");
    return 0;
}
