/* Threads pass blocks through shared slots, so most are freed by another thread than made them, and
 * addresses are reused across threads at once. Prints the totals that a trace must have.
 * usage: handover THREADS ROUNDS_PER_THREAD */
#include "common.h"
#include <stdatomic.h>

enum { SLOTS = 256, MAX_THREADS = 2048 };

static _Atomic(void *) slots[SLOTS];
static atomic_long allocations, bytes;
static pthread_barrier_t all_started;
static long rounds;

static void *pass_blocks(void *seed)
{
    unsigned long random = (unsigned long)seed + 1, made = 0, total = 0;
    kept = map_anonymous(4096);
    pthread_barrier_wait(&all_started);
    for (long i = 0; i < rounds; i++) {
        random = random * 6364136223846793005 + 1442695040888963407;
        /* Some are too large for a thread's own cache. */
        size_t size = 1 + (random >> 33) % (i % 16 ? 200 : 3000);
        void *old = atomic_exchange(&slots[(random >> 20) % SLOTS], malloc(size));
        made++, total += size;
        if (old && i % 8 == 0)
            old = realloc(old, 1500), made++, total += 1500;
        free(old);
    }
    allocations += made;
    bytes += total;
    return NULL;
}

int main(int argc, char **argv)
{
    static pthread_t ids[MAX_THREADS];
    long threads = atol(argv[1]);
    rounds = atol(argv[2]);
    pthread_barrier_init(&all_started, NULL, threads);
    for (long t = 0; t < threads; t++)
        CHECK(!pthread_create(&ids[t], NULL, pass_blocks, (void *)t), "no thread");
    for (long t = 0; t < threads; t++)
        pthread_join(ids[t], NULL);
    for (int i = 0; i < SLOTS; i++)
        free(slots[i]);
    printf("%ld %ld\n", (long)allocations, (long)bytes);
    return 0;
}
