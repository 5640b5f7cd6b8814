/* One thread allocates inside dl_iterate_phdr, one loads and unloads a library, one only allocates.
 * A tool must not take the loader's locks and its own in both orders, or read an unloaded object. */
// expect: malloc 754624
#include "common.h"
#include <link.h>
#include <stdatomic.h>

/* Absolute path of a file in the program's own folder. */
static atomic_int stop;

static int visit(struct dl_phdr_info *info, size_t size, void *count)
{
    (void)info, (void)size;
    if (++*(long *)count == 1)
        kept = malloc(754624);
    churn(2);
    return 0;
}

static void *walk(void *count)
{
    do {
        dl_iterate_phdr(visit, count);
        usleep(20);
    } while (!stop);
    return NULL;
}

static void *allocate(void *arg)
{
    while (!stop) {
        churn(100);
        usleep(20);
    }
    return arg;
}

int main(void)
{
    pthread_t a, b;
    long visits = 0;
    const char *path = beside("libguest.so");
    CHECK(!pthread_create(&a, NULL, walk, &visits), "no thread");
    CHECK(!pthread_create(&b, NULL, allocate, NULL), "no thread");
    for (int i = 0; i < 300; i++) {
        void *h = dlopen(path, RTLD_NOW);
        CHECK(h, "dlopen: %s", dlerror());
        int (*guest)(int) = dlsym(h, "guest");
        CHECK(guest && guest(i) == i + 1, "wrong answer in round %d", i);
        dlclose(h);
    }
    stop = 1;
    pthread_join(a, NULL);
    pthread_join(b, NULL);
    CHECK(visits > 0 && kept, "no object was visited");
    puts("ok");
    return 0;
}
