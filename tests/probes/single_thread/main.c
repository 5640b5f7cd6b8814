/* Enters a new user namespace, which only a one-thread process may do, and counts its threads. A
 * tool must not add a thread. Where namespaces are not permitted, only the count is checked. */
// expect: malloc 726192
#include "common.h"
#include <errno.h>
#include <sched.h>

/* A number from the process's status file, such as "VmSize:" (in KiB). */
static long status_field(const char *key)
{
    char line[256];
    long value = -1;
    FILE *f = fopen("/proc/self/status", "r");
    CHECK(f, "cannot open the status file");
    while (fgets(line, sizeof line, f))
        if (!strncmp(line, key, strlen(key)))
            value = atol(line + strlen(key));
    fclose(f);
    return value;
}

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
