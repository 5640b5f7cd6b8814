/* Checks errno around allocation and mapping calls that succeed and fail, on a new thread and on
 * the first one, and a pending dlerror text too. A tool must leave both as libc leaves them. */
// expect: malloc 724415
#include "common.h"
#include <errno.h>

#define AFTER(call, want) \
    do { \
        *(volatile int *)&errno = 4242; \
        __asm__ volatile("" ::: "memory"); \
        call; \
        __asm__ volatile("" ::: "memory"); \
        int got = *(volatile int *)&errno; \
        CHECK(got == (want), "errno is %d, not %d, after %s", got, want, #call); \
    } while (0)

static volatile size_t too_much = (size_t)1 << 62;

static void *run(void *mark)
{
    AFTER(kept = malloc(mark ? 724415 : 40), 4242);
    AFTER(free(kept), 4242);
    for (int i = 0; i < 20000; i++) {
        AFTER(kept = calloc(1, 16 + i % 500), 4242);
        AFTER(kept = realloc(kept, 700), 4242);
        AFTER(free(kept), 4242);
    }
    AFTER(kept = malloc(too_much), ENOMEM);
    AFTER(kept = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4242);
    AFTER(munmap((char *)kept + 1, 4096), EINVAL);
    AFTER(munmap(kept, 4096), 4242);
    AFTER(kept = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE, -1, 0), EBADF);
    return NULL;
}

int main(void)
{
    pthread_t t;
    const char *stale = dlerror();
    if (stale)
        stale = strdup(stale);
    CHECK(!pthread_create(&t, NULL, run, "mark"), "no thread");
    pthread_join(t, NULL);
    CHECK(!dlopen("/nonexistent/libnone.so", RTLD_NOW), "opened a missing library");
    run(NULL);
    CHECK(dlerror(), "the pending dlerror text was lost");
    CHECK(!stale, "dlerror was set at start: %s", stale);
    puts("ok");
    return 0;
}
