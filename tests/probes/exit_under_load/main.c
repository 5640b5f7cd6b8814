/* Children exit while their other threads allocate, map and start more threads. A tool must neither
 * hang nor crash when it closes its record under them. */
// expect: malloc 749001
#include "common.h"

static void *brief(void *unused)
{
    churn(100);
    return unused;
}

static void *busy(void *unused)
{
    for (;;) {
        churn(3000);
        munmap(map_anonymous(8192), 8192);
        in_thread(brief, NULL);
    }
    return unused;
}

int main(void)
{
    for (int round = 0; round < 30; round++) {
        pid_t pid = fork();
        if (!pid) {
            pthread_t thread;
            for (int i = 0; i < 3; i++)
                pthread_create(&thread, NULL, busy, NULL);
            usleep(300 * round);
            kept = malloc(749001);
            exit(0);
        }
        reap(pid, 0, "the child");
    }
    puts("ok");
    return 0;
}
