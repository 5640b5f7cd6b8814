/* Reaps a killed child in each way that libc has, and cancels a thread that waits for one. */
#include "common.h"
#include <errno.h>
#include <sys/resource.h>

static pid_t start(int is_killed)
{
    pid_t child = fork();
    if (child == 0) {
        is_killed ? raise(SIGKILL) : pause();
        _exit(1);
    }
    return child;
}

static void *wait_for_ever(void *unused) { return wait(NULL), NULL; }

int main(void)
{
    int status = 0;
    siginfo_t info;
    pthread_t waiter;
    void *result;
    CHECK(start(1) == wait(NULL), "wait");
    CHECK(waitpid(start(1), &status, 0) > 0 && WTERMSIG(status) == SIGKILL, "waitpid");
    start(1);
    CHECK(wait3(&status, 0, &(struct rusage){}) > 0, "wait3");
    CHECK(waitid(P_PID, start(1), &info, WEXITED) == 0 && info.si_status == SIGKILL, "waitid");
    CHECK(wait(&status) == -1 && errno == ECHILD, "a child is left");

    pid_t last = start(0);
    pthread_create(&waiter, NULL, wait_for_ever, NULL);
    usleep(100000);
    pthread_cancel(waiter), pthread_join(waiter, &result);
    CHECK(result == PTHREAD_CANCELED, "the wait is not cancelled");
    kill(last, SIGKILL);
    CHECK(wait4(last, NULL, 0, NULL) == last, "wait4");
}
