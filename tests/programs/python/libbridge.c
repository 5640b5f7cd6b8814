/* The C side of the Python programs. */
#include <pthread.h>
#include <stdlib.h>

void *volatile kept;

void take_block(void) { kept = malloc(7700001); }

/* Allocates from one place with the GIL, and then without. */
void take_twice(void *(*release)(void), void (*acquire)(void *)) {
    void *state = NULL;
    for (volatile int turn = 0; turn < 2; turn++) {
        state = turn ? release() : NULL;
        __asm__ volatile("" ::: "memory");
        kept = malloc(7700003 + turn);
    }
    acquire(state);
}

void deliver(void (*callback)(void)) {
    callback();
    kept = NULL;
}

void crash(void) { *(volatile int *)kept = 0; }

/* Allocates for ever, without the GIL. */
void churn(void) {
    for (;;) {
        void *volatile block = malloc(100);
        free(block);
    }
}

static void allocate_on_dirty_stack(void *unused) {
    (void)unused;
    volatile char dirt[64 << 10];
    for (size_t index = 0; index < sizeof dirt; index++)
        dirt[index] = 0x5a;
    kept = malloc(7700002);
}

/* Ends the thread under its Python frames. The destructor runs while the interpreter still has them. */
void leave(void) {
    extern int __cxa_thread_atexit_impl(void (*)(void *), void *, void *);
    extern void *__dso_handle;
    __cxa_thread_atexit_impl(allocate_on_dirty_stack, NULL, &__dso_handle);
    pthread_exit(NULL);
}
