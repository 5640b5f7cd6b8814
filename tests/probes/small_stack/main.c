/* A thread with the smallest stack allowed, 2 KiB of it in use, makes its first malloc and mmap. A
 * tool must not eat that stack, either with deep frames or with large static TLS. */
// expect: malloc 722638
#include "common.h"
#include <limits.h>

static void *run(void *arg)
{
    volatile char used[2048];
    used[0] = used[sizeof used - 1] = 1;
    kept = malloc(722638);
    churn(20000);
    void *p = mmap(NULL, 8192, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (p == MAP_FAILED || munmap(p, 8192))
        return NULL;
    return kept && used[0] ? arg : NULL;
}

int main(void)
{
    pthread_attr_t attr;
    pthread_t t;
    void *result = NULL;
    pthread_attr_init(&attr);
    CHECK(!pthread_attr_setstacksize(&attr, PTHREAD_STACK_MIN), "stack size refused");
    int err = pthread_create(&t, &attr, run, "done");
    CHECK(!err, "pthread_create: %s", strerror(err));
    pthread_join(t, &result);
    CHECK(result, "the thread could not allocate");
    puts("ok");
    return 0;
}
