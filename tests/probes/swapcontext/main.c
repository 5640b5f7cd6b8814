/* Three coroutines on their own stacks yield to a scheduler from inside a qsort callback. A tool
 * must not assume that one thread's calls return in the order they were made. */
// expect: malloc 727969
#include "common.h"
#include <ucontext.h>

enum { FIBERS = 3, STACK = 65536 };
static ucontext_t scheduler, fiber[FIBERS];
static int current, done[FIBERS], sorted;

static int compare(const void *a, const void *b)
{
    churn(2);
    swapcontext(&fiber[current], &scheduler);
    return *(const int *)a - *(const int *)b;
}

static void body(int id)
{
    int v[8], good = 1;
    for (int i = 0; i < 8; i++)
        v[i] = id * 10 + (i * 5 + id) % 8;
    qsort(v, 8, sizeof *v, compare);
    for (int i = 0; i < 8; i++)
        good &= v[i] == id * 10 + i;
    if (id == 1)
        kept = malloc(727969);
    sorted += good;
    done[id] = 1;
}

int main(void)
{
    for (current = 0; current < FIBERS; current++) {
        getcontext(&fiber[current]);
        fiber[current].uc_stack = (stack_t){ .ss_sp = malloc(STACK), .ss_size = STACK };
        fiber[current].uc_link = &scheduler;
        makecontext(&fiber[current], (void (*)(void))body, 1, current);
    }
    while (done[0] + done[1] + done[2] < FIBERS)
        for (current = 0; current < FIBERS; current++)
            if (!done[current])
                swapcontext(&scheduler, &fiber[current]);
    CHECK(sorted == FIBERS && kept, "%d of %d coroutines sorted their data", sorted, FIBERS);
    puts("ok");
    return 0;
}
