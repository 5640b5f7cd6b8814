/* Cancels a thread that waits for a child, and interrupts another wait with a signal. A tool that
 * watches waits must leave both possible. */
// expect: malloc 747001
#include "common.h"
#include <errno.h>
#include <signal.h>

static void clean_up(void *unused) { kept = malloc(747001); }
static void interrupt(int signal) {}

static void *await(void *unused)
{
    pthread_cleanup_push(clean_up, NULL);
    wait(NULL);
    pthread_cleanup_pop(0);
    return NULL;
}

int main(void)
{
    pthread_t thread;
    void *result;
    int gate[2];
    CHECK(!pipe(gate), "no pipe");
    pid_t child = fork();
    if (!child)
        _exit(read(gate[0], &result, 1));
    CHECK(!pthread_create(&thread, NULL, await, NULL), "no thread");
    usleep(20000);
    CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED, "not cancelled");
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = interrupt}, NULL);
    ualarm(10000, 10000);
    CHECK(wait(NULL) == -1 && errno == EINTR, "the wait was not interrupted");
    signal(SIGALRM, SIG_IGN);
    CHECK(write(gate[1], "", 1) == 1, "cannot write");
    reap(child, 1, "the child");
    puts("ok");
    return 0;
}
