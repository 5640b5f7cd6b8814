/* Takes the steps that its arguments name, in order:
 *
 *   detach     forks twice, with a new session in between; only the grandchild goes on
 *   user       becomes the user nobody
 *   root       enters the folder "empty" as its root
 *   namespace  forks into a new PID namespace; the parent waits, and goes no further
 *   workers=N  forks N children that go on side by side; the parent waits, and goes no further
 *   turns=N    the same, with one child at a time
 *   await      waits for a file named "go"
 *   work=N     makes N allocations of 7901 bytes
 *   threads=N  makes 1000 such allocations in each of N threads, which all exist at one time
 *   die        crashes
 */
#include "common.h"
#include <fcntl.h>
#include <sched.h>
#include <signal.h>

static pthread_barrier_t all_have_worked;

static void work(int blocks)
{
    for (int i = 0; i < blocks; i++) {
        void *volatile block = malloc(7901);
        free(block);
    }
}

static void *work_in_thread(void *unused)
{
    work(1000);
    pthread_barrier_wait(&all_have_worked);
    return unused;
}

static void run_threads(int count)
{
    pthread_t threads[count];
    pthread_barrier_init(&all_have_worked, NULL, count);
    for (int i = 0; i < count; i++)
        CHECK(!pthread_create(&threads[i], NULL, work_in_thread, NULL), "no thread");
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}

/* Returns only in the children. */
static void fork_children(int count, int one_at_a_time)
{
    for (int i = 0; i < count; i++) {
        pid_t child = fork();
        CHECK(child >= 0, "no child");
        if (!child)
            return;
        if (one_at_a_time)
            wait(NULL);
    }
    while (wait(NULL) > 0)
        continue;
    exit(0);
}

int main(int argc, char **argv)
{
    /* After a change of user or root, this descriptor is the only way to "go". */
    int home = open(".", O_PATH);
    for (int i = 1, count; i < argc; i++) {
        const char *step = argv[i];
        if (!strcmp(step, "detach")) {
            if (fork())
                _exit(0);
            setsid();
            if (fork())
                _exit(0);
            close(0), close(1), close(2);
        } else if (!strcmp(step, "user")) {
            CHECK(!setgid(65534) && !setuid(65534), "not root");
        } else if (!strcmp(step, "root")) {
            CHECK(!chroot("empty") && !chdir("/"), "not root");
        } else if (!strcmp(step, "namespace")) {
            CHECK(!unshare(CLONE_NEWPID), "not root");
            fork_children(1, 1);
        } else if (sscanf(step, "workers=%d", &count)) {
            fork_children(count, 0);
        } else if (sscanf(step, "turns=%d", &count)) {
            fork_children(count, 1);
        } else if (!strcmp(step, "await")) {
            /* The limit keeps a failed test from leaving a process behind. */
            for (int tries = 0; faccessat(home, "go", F_OK, 0) && tries < 12000; tries++)
                usleep(10000);
        } else if (sscanf(step, "work=%d", &count)) {
            work(count);
        } else if (sscanf(step, "threads=%d", &count)) {
            run_threads(count);
        } else {
            CHECK(!strcmp(step, "die"), "no such step: %s", step);
            /* The first process of a PID namespace ignores its own SIGKILL, but not a fault. */
            __builtin_trap();
        }
    }
    return 0;
}
