/* Drops the resource or privilege that its argument names, and then makes 600,000 heap calls, half of them in a new thread. */
#include "common.h"
#include <malloc.h>
#include <sys/resource.h>

static void *work(void *unused)
{
    for (unsigned long i = 0, random = 1; i < 150000; i++) {
        random = random * 6364136223846793005 + 1;
        kept = malloc(1 + (random >> 54));
        free(kept);
    }
    return unused;
}

static void limit(int resource, rlim_t most) { CHECK(!setrlimit(resource, &(struct rlimit){most, most}), "no limit"); }

int main(int argc, char **argv)
{
    static char stack[1 << 18];
    pthread_attr_t on_own_stack;
    pthread_t thread;
    if (!strcmp(argv[1], "user"))
        CHECK(!setgid(65534) && !setuid(65534), "not root");
    if (!strcmp(argv[1], "root"))
        CHECK(!chroot("empty") && !chdir("/"), "not root");
    if (!strcmp(argv[1], "file_size"))
        limit(RLIMIT_FSIZE, 1000);
    if (!strcmp(argv[1], "descriptors"))
        limit(RLIMIT_NOFILE, 3);
    if (!strcmp(argv[1], "address_space")) {
        mallopt(M_ARENA_MAX, 1);
        free(kept = malloc(1));
        limit(RLIMIT_AS, 1 << 20);
    }
    work(NULL);
    pthread_attr_init(&on_own_stack);
    pthread_attr_setstack(&on_own_stack, stack, sizeof stack);
    CHECK(!pthread_create(&thread, &on_own_stack, work, NULL) && !pthread_join(thread, NULL), "no thread");
    return write(1, "ok\n", 3) != 3;
}
