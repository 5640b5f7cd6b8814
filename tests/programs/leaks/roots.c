/* Holds blocks only by thread-locals, a blocked thread's stack, a plug-in's static, and a mapping. */
// flags: -O0 -Wl,-z,now -ldl
#include "scrub.h"
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <unistd.h>

static __thread void *scratch;
static sem_t ready;

static void fill(void **slot, size_t size) { *slot = calloc(1, size); }

static void *waiter(void *unused) {
    void *request;
    fill(&request, 100000);
    fill(&scratch, 200000);
    scrub();
    sem_post(&ready);
    for (;;)
        pause();
    return unused;
}

int main(int argc, char **argv) {
    pthread_t thread;
    sem_init(&ready, 0, 0);
    pthread_create(&thread, NULL, waiter, NULL);
    sem_wait(&ready);

    void (*plugin_start)(void) = dlsym(dlopen(argv[1], RTLD_NOW), "plugin_start");
    plugin_start();

    void **table = mmap(NULL, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    fill(&table[70000], 800000);

    fill(&scratch, 1600000);
    scrub();
}
