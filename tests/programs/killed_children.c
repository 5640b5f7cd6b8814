/* Kills vfork children while they are busy, and allocates on a new thread after each.
 * Usage: killed_children exec | fork. The first looks for a program that is not there, and the second forks under the agent's lock. */
#include "common.h"
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>

static atomic_int child;
static int tries_exec;

static void *watchdog(void *round)
{
    while (!child)
        usleep(100);
    usleep(200 + (long)round * 7);
    kill(child, SIGKILL);
    return NULL;
}

static void *worker(void *unused)
{
    free(kept = malloc(7001));
    return NULL;
}

static __attribute__((noinline)) pid_t spawn(void)
{
    static char *const words[] = {"./absent", NULL};
    pid_t pid = vfork();
    if (pid == 0) {
        for (child = getpid();;) {
            if (tries_exec)
                execve(words[0], words, environ);
            else
                /* These flags are refused, so no child is made. */
                syscall(SYS_clone, (long)CLONE_SIGHAND, 0L, 0L, 0L, 0L);
        }
    }
    return pid;
}

int main(int argc, char **argv)
{
    tries_exec = !strcmp(argv[1], "exec");
    for (long round = 0; round < 50; round++) {
        pthread_t thread;
        child = 0;
        pthread_create(&thread, NULL, watchdog, (void *)round);
        pid_t pid = spawn();
        CHECK(pid > 0 && !pthread_join(thread, NULL) && waitpid(pid, NULL, 0) == pid, "no child");
        in_thread(worker, NULL);
        munmap(map_anonymous(7003), 7003);
    }
    puts("ok");
}
