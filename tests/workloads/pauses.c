/* Allocates and frees without end, beside argv[1] threads that sleep. For each byte of input it prints what has happened since
 * the last: its longest pause in nanoseconds, its steps, and its nanoseconds of CPU time. */
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

static long now(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void *doze(void *unused)
{
    for (;;)
        pause();
    return unused;
}

int main(int argc, char **argv)
{
    static void *blocks[256];
    pthread_t thread;
    for (int count = argc > 1 ? atoi(argv[1]) : 0; count > 0; count--)
        pthread_create(&thread, NULL, doze, NULL);
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    for (char byte;;) {
        long longest = 0, steps = 0, cpu = now(CLOCK_THREAD_CPUTIME_ID), last = now(CLOCK_MONOTONIC);
        do {
            for (int i = 0; i < 1024; i++) {
                free(blocks[i % 256]);
                blocks[i % 256] = malloc(16 + i * 37 % 900);
            }
            long time = now(CLOCK_MONOTONIC);
            longest = time - last > longest ? time - last : longest;
            last = time;
        } while (++steps % 16 || poll(&(struct pollfd){.fd = 0, .events = POLLIN}, 1, 0) < 1);
        if (read(0, &byte, 1) < 1)
            return 0;
        printf("%ld %ld %ld\n", longest, steps, now(CLOCK_THREAD_CPUTIME_ID) - cpu);
        fflush(stdout);
    }
}
