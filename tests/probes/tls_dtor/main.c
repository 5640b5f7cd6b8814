/* Threads allocate only in a key destructor that re-arms itself up to the last round glibc runs. A
 * tool must not need its own per-thread state to be alive, or able to be torn down, by then. */
// expect: malloc 711976
#include "common.h"
#include <stdint.h>

enum { THREADS = 20, ROUNDS = 4 };
static pthread_key_t key;
static int finished;

static void farewell(void *value)
{
    intptr_t round = (intptr_t)value;
    churn(50);
    if (round < ROUNDS)
        pthread_setspecific(key, (void *)(round + 1));
    else if (++finished == THREADS)
        kept = malloc(711976);
}

static void *run(void *arg)
{
    pthread_setspecific(key, (void *)1);
    return arg;
}

int main(void)
{
    CHECK(!pthread_key_create(&key, farewell), "no key");
    for (int i = 0; i < THREADS; i++) {
        pthread_t t;
        CHECK(!pthread_create(&t, NULL, run, NULL), "no thread");
        pthread_join(t, NULL);
    }
    CHECK(finished == THREADS && kept, "%d of %d threads reached the last round", finished, THREADS);
    puts("ok");
    return 0;
}
