#include "common.h"
#include <sched.h>
#include <stdatomic.h>

enum { WORKERS = 4 };
static pthread_t workers[WORKERS];
static atomic_int started, stop, failures;

static void *work(void *mark)
{
    started++;
    while (!stop) {
        void *p = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        void *volatile q = malloc(48);
        failures += p == MAP_FAILED || munmap(p, 4096) || !q;
        free(q);
    }
    if (mark)
        kept = malloc(752847);
    return NULL;
}

__attribute__((constructor)) static void start_workers(void)
{
    for (int i = 0; i < WORKERS; i++)
        if (pthread_create(&workers[i], NULL, work, i ? NULL : workers))
            abort();
    while (started < WORKERS)
        sched_yield();
}

int stop_workers(void)
{
    stop = 1;
    for (int i = 0; i < WORKERS; i++)
        pthread_join(workers[i], NULL);
    return failures + !kept;
}
