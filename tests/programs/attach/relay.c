/* One thread allocates and two others free, until there is input. */
#include "serving.h"

enum { SLOTS = 1 << 16 };
static void *_Atomic slots[SLOTS];

static void *consume(void *unused)
{
    for (unsigned i = 0;; i++)
        free(__atomic_exchange_n(&slots[i % SLOTS], NULL, __ATOMIC_ACQ_REL));
    return unused;
}

int main(void)
{
    pthread_t thread;
    kept = malloc(1);
    for (int i = 0; i < 2; i++)
        CHECK(!pthread_create(&thread, NULL, consume, NULL), "no thread");
    for (ready(); !input_waits();)
        for (int i = 0; i < SLOTS; i++)
            if (!slots[i])
                slots[i] = malloc(24);
    _exit(0);
}
