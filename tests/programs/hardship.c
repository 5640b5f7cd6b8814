/* Gives up what its argument names, and then makes 600,000 heap calls, half of them in a new thread. */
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

static void *idle(void *unused) { return unused; }
static void limit(int resource, rlim_t most) { CHECK(!setrlimit(resource, &(struct rlimit){most, most}), "no limit"); }

int main(int argc, char **argv)
{
    if (!strcmp(argv[1], "user"))
        CHECK(!setgid(65534) && !setuid(65534), "not root");
    if (!strcmp(argv[1], "root"))
        CHECK(!chroot("empty") && !chdir("/"), "not root");
    if (!strcmp(argv[1], "file_size"))
        limit(RLIMIT_FSIZE, 1000);
    if (!strcmp(argv[1], "descriptors"))
        limit(RLIMIT_NOFILE, 3);
    if (!strcmp(argv[1], "address_space")) {
        /* The thread will find its stack in libc's cache, and its blocks in the first heap. */
        mallopt(M_ARENA_MAX, 1);
        in_thread(idle, NULL);
        free(kept = malloc(1));
        limit(RLIMIT_AS, 1 << 20);
    }
    work(NULL);
    in_thread(work, NULL);
    return write(1, "ok\n", 3) != 3;
}
