/* Forks 40 times while two threads allocate and map; fork handlers and children allocate too. A
 * tool must leave no lock held in a child, and should record the child's allocations. */
// expect: malloc 713753
#include "common.h"
#include <stdatomic.h>

static atomic_int stop;

static void map_once(void)
{
    void *p = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(p != MAP_FAILED, "mmap failed");
    munmap(p, 8192);
}

static void *busy(void *arg)
{
    while (!stop) {
        churn(20);
        map_once();
    }
    return arg;
}

static void around_fork(void) { churn(3); }

int main(void)
{
    pthread_t t[2];
    pthread_atfork(around_fork, around_fork, around_fork);
    for (int i = 0; i < 2; i++)
        CHECK(!pthread_create(&t[i], NULL, busy, NULL), "no thread");
    for (int i = 0; i < 40; i++) {
        pid_t pid = fork();
        if (pid == 0) {
            alarm(5);
            churn(100);
            map_once();
            if (i == 39)
                kept = malloc(713753);
            exit(0);
        }
        reap(pid, 0, "forked child (0xe means it hung)");
    }
    stop = 1;
    for (int i = 0; i < 2; i++)
        pthread_join(t[i], NULL);
    puts("ok");
    return 0;
}
