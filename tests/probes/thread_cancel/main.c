/* One thread allocates with a cancellation pending, one is cancelled in read, one calls
 * pthread_exit. A tool must not turn malloc into a cancellation point or get in the way of the
 * forced unwind. */
// expect: malloc 733300
#include "common.h"

static volatile int got_through, cleanups;
static int quiet[2];

static void cleanup(void *mark)
{
    kept = malloc(mark ? 733300 : 32);
    cleanups++;
}

static void *pending(void *arg)
{
    pthread_cleanup_push(cleanup, arg);
    pthread_cancel(pthread_self());
    churn(50000);
    munmap(mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096);
    got_through = 1;
    pthread_testcancel();
    pthread_cleanup_pop(0);
    return NULL;
}

static void *blocked(void *arg)
{
    char c;
    pthread_cleanup_push(cleanup, arg);
    while (read(quiet[0], &c, 1))
        ;
    pthread_cleanup_pop(0);
    return NULL;
}

static void *leaving(void *arg)
{
    pthread_cleanup_push(cleanup, NULL);
    pthread_exit(arg);
    pthread_cleanup_pop(0);
}

int main(void)
{
    pthread_t t;
    void *result;
    CHECK(!pipe(quiet), "no pipe");

    CHECK(!pthread_create(&t, NULL, pending, NULL), "no thread");
    pthread_join(t, &result);
    CHECK(got_through, "the thread was cancelled inside an allocation call");
    CHECK(result == PTHREAD_CANCELED, "the pending cancellation was lost");

    CHECK(!pthread_create(&t, NULL, blocked, "mark"), "no thread");
    usleep(20000);
    pthread_cancel(t);
    pthread_join(t, &result);
    CHECK(result == PTHREAD_CANCELED, "the blocked thread was not cancelled");

    CHECK(!pthread_create(&t, NULL, leaving, quiet), "no thread");
    pthread_join(t, &result);
    CHECK(result == quiet, "pthread_exit's value was lost");
    CHECK(cleanups == 3, "%d of 3 cleanup handlers ran", cleanups);
    puts("ok");
    return 0;
}
