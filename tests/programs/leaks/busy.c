/* Loses one block, and exits while its threads resize a table, allocate, and hold blocks in a vector register and a red zone. */
// flags: -O0 -Wl,-z,now
#include "scrub.h"
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

static sem_t ready;
static void *in_vector, *in_red_zone;

static void fill(void **slot, size_t size) { *slot = calloc(1, size); }

/* Spends most of its time inside realloc, which moves the table. */
static void *resize(void *unused) {
    void **table = calloc(100, sizeof *table);
    for (int i = 0; i < 100; i++) fill(&table[i], 1008);
    scrub();
    sem_post(&ready);
    for (;;) {
        table = realloc(table, 60000);
        void *fence = malloc(30000);
        table = realloc(table, 100000);
        free(fence);
    }
    return unused;
}

static void *churn(void *unused) {
    sem_post(&ready);
    for (;;) free(malloc(2000));
    return unused;
}

#ifdef __x86_64__
/* Takes the pointer from its global, and keeps it where optimized code may: the ABI protects both places. */
#define HOLD(global, place) \
    __asm__ volatile("movq %0, %%rax; movq %%rax, " place "; xorl %%eax, %%eax; movq %%rax, %0; 1: pause; jmp 1b" \
                     : "+m"(global) : : "rax", "xmm7", "memory")
#else
#define HOLD(global, place) for (void *volatile held = __atomic_exchange_n(&global, NULL, __ATOMIC_SEQ_CST); held;)
#endif

static void *hold_in_vector(void *unused) {
    HOLD(in_vector, "%%xmm7");
    return unused;
}

static void *hold_in_red_zone(void *unused) {
    HOLD(in_red_zone, "-64(%%rsp)");
    return unused;
}

static void lose(void) { memset(malloc(7008), 0, 7008); }

int main(void) {
    fill(&in_vector, 30000);
    fill(&in_red_zone, 50000);
    lose();
    scrub();

    pthread_t thread;
    sem_init(&ready, 0, 0);
    void *(*bodies[])(void *) = {hold_in_vector, hold_in_red_zone, churn, resize};
    for (int i = 0; i < 4; i++) pthread_create(&thread, NULL, bodies[i], NULL);
    sem_wait(&ready);
    sem_wait(&ready);
    while (__atomic_load_n(&in_vector, __ATOMIC_SEQ_CST) || __atomic_load_n(&in_red_zone, __ATOMIC_SEQ_CST)) usleep(1000);
    usleep(20000);
    scrub();
}
