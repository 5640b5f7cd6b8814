/* Loses memory, or seems to, in the way that its argument names. */
// flags: -O0 -Wl,-z,now
#include "common.h"
#include "scrub.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

void __lsan_ignore_object(const void *) __attribute__((weak));
void __lsan_disable(void) __attribute__((weak));
void __lsan_enable(void) __attribute__((weak));

void **inherited;
void *mapping;

static void lose(size_t size) { memset(malloc(size), 0, size); }

static void **chain(size_t size)
{
    void **head = calloc(1, size);
    *head = calloc(1, size + 1);
    return head;
}

static void on_purpose(void)
{
    CHECK(__lsan_ignore_object && __lsan_disable && __lsan_enable, "no sanitizer");
    __lsan_ignore_object((char *)chain(1000) + 8);
    __lsan_disable();
    chain(2000);
    __lsan_enable();
    chain(3000);
}

static void with_child(void)
{
    inherited = calloc(1, 1000);
    lose(2000);
    if (fork() == 0) {
        *inherited = calloc(1, 4000);
        lose(8000);
        scrub();
        _exit(0);
    }
    wait(NULL);
}

static void mappings(void)
{
    mapping = map_anonymous(1 << 20);
    memset(map_anonymous(1 << 16), 1, 1 << 16);
}

/* The new block takes the place of a freed one, which had a pointer to the lost one. */
static void reused(void)
{
    void **old = malloc(200);
    old[10] = malloc(5000);
    free(old);
    kept = malloc(200);
}

static void on_gpu(void)
{
    int (*allocate)(void **, size_t) = dlsym(RTLD_DEFAULT, "cuMemAlloc_v2");
    int (*start)(unsigned) = dlsym(RTLD_DEFAULT, "cuInit");
    int (*retain)(void **, int) = dlsym(RTLD_DEFAULT, "cuDevicePrimaryCtxRetain");
    int (*use)(void *) = dlsym(RTLD_DEFAULT, "cuCtxSetCurrent");
    void *context, *block;
    CHECK(start && !start(0) && !retain(&context, 0) && !use(context), "no context");
    CHECK(!allocate(&mapping, 4096) && !allocate(&block, 8192), "no GPU memory");
}

static void *exit_after_main(void *main_thread)
{
    pthread_join(*(pthread_t *)main_thread, NULL);
    lose(7008);
    scrub();
    exit(0);
}

int main(int argc, char **argv)
{
    static pthread_t main_thread, other;
#define IS(name) (argc > 1 && !strcmp(argv[1], name))
    if (IS("on_purpose"))
        on_purpose();
    if (IS("child"))
        with_child();
    if (IS("mappings"))
        mappings();
    if (IS("reused"))
        reused();
    if (IS("gpu"))
        on_gpu();
    if (IS("killed"))
        raise(SIGKILL);
    if (IS("undumpable"))
        prctl(PR_SET_DUMPABLE, 0);
    if (IS("main_ended")) {
        main_thread = pthread_self();
        pthread_create(&other, NULL, exit_after_main, &main_thread);
        pthread_exit(NULL);
    }
    scrub();
}
