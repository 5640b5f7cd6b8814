// Threads that are named in each way, and then six like child processes and a large one.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static void *volatile kept;
static pthread_barrier_t named;

static void *work(void *number) {
    // This is before the thread has its name.
    kept = malloc(1000);
    char name[16];
    snprintf(name, sizeof name, "worker-%d", (int)(long)number);
    pthread_setname_np(pthread_self(), name);
    kept = malloc(7001);
    return NULL;
}

static void *clean(void *unused) {
    prctl(PR_SET_NAME, "janitor-of-the-whole-cache");
    kept = malloc(7002);
    return unused;
}

static void *upload(void *unused) {
    pthread_barrier_wait(&named);
    kept = malloc(7003);
    return unused;
}

int main(void) {
    pthread_t threads[6];
    pthread_barrier_init(&named, NULL, 2);
    for (long number = 0; number < 4; number++) pthread_create(&threads[number], NULL, work, (void *)(9 + number));
    pthread_create(&threads[4], NULL, clean, NULL);
    pthread_create(&threads[5], NULL, upload, NULL);
    pthread_setname_np(threads[5], "up\033[2Jloader");
    pthread_barrier_wait(&named);
    for (int index = 0; index < 6; index++) pthread_join(threads[index], NULL);
    for (int child = 0; child < 7; child++) {
        if (fork() == 0) _exit(!(kept = malloc(child == 3 ? 1 << 20 : 1024)));
        wait(NULL);
    }
}
