/* Four threads add blocks to one table from the same call stack. */
// flags: -O0 -pthread
#include <pthread.h>

#include "scrub.h"

enum { THREADS = 4, EACH = 100 };

void *table[THREADS * EACH];
static pthread_barrier_t together;

static void *fill(void *first) {
    void **slot = first;
    pthread_barrier_wait(&together);
    for (int i = 0; i < EACH; i++)
        slot[i] = calloc(1, 5000);
    pthread_barrier_wait(&together);
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    pthread_barrier_init(&together, NULL, THREADS);
    for (int i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, fill, &table[i * EACH]);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    scrub();
}
