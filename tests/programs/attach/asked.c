/* Does what it is asked, each time with blocks of a size N from 7000 to 7009:
 *
 *   allocate N   makes 1,000 blocks, and maps N pages      free N    frees those blocks
 *   churn N      makes and frees 100,000 blocks            call N    calls `mix` N times
 *   thread N     allocates in a new thread                 gpu N     allocates with the CUDA driver that is preloaded
 *   fork N       a child allocates, and lives on           spawn N   the same in a new program
 *   confine N    forbids system call N on pain of death    exit N    exits with status N
 */
#include "serving.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <spawn.h>

enum { BLOCKS = 1000 };
static void *blocks[10][BLOCKS];

OWN_FRAME void *make_blocks(void *size)
{
    for (int i = 0; i < BLOCKS; i++)
        blocks[(size_t)size % 10][i] = malloc((size_t)size);
    return NULL;
}

OWN_FRAME void map_range(size_t pages) { kept = map_anonymous(pages * getpagesize()); }

OWN_FRAME long mix(long value) { return value * 37 + 11; }

static void live_as_child(size_t size)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    allow_attaching();
    make_blocks((void *)size);
    say("ok");
    for (;;)
        pause();
}

static void confine(int number)
{
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof code / sizeof *code, code};
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), "no filter");
}

#ifndef STATIC
static void allocate_on_gpu(size_t size)
{
    int (*allocate)(void **, size_t) = dlsym(RTLD_DEFAULT, "cuMemAlloc_v2");
    int (*start)(unsigned) = dlsym(RTLD_DEFAULT, "cuInit");
    int (*retain)(void **, int) = dlsym(RTLD_DEFAULT, "cuDevicePrimaryCtxRetain");
    int (*use)(void *) = dlsym(RTLD_DEFAULT, "cuCtxSetCurrent");
    void *context, *block;
    CHECK(start && retain && use && !start(0) && !retain(&context, 0) && !use(context), "no context");
    CHECK(allocate && !allocate(&block, size), "no GPU memory");
}
#endif

int main(int argc, char **argv)
{
    if (argc > 1)
        live_as_child(atol(argv[1]));
    ready();
    for (const char *command; (command = hear());) {
        char *argument = strchr(command, ' ') + 1;
        size_t n = atol(argument);
        pid_t child = 0;
#define IS(name) !strncmp(command, name " ", sizeof name)
        if (IS("allocate"))
            make_blocks((void *)n), map_range(n);
        for (int i = 0; IS("free") && i < BLOCKS; i++)
            free(blocks[n % 10][i]);
        for (int i = 0; IS("churn") && i < 100000; i++)
            free(kept = malloc(n));
        for (size_t i = 0; IS("call") && i < n; i++)
            CHECK(mix(i) == (long)i * 37 + 11, "a wrong result");
        if (IS("thread"))
            in_thread(make_blocks, (void *)n);
#ifndef STATIC
        if (IS("gpu"))
            allocate_on_gpu(n);
#endif
        if (IS("fork") && (child = fork()) == 0)
            live_as_child(n);
        if (IS("spawn"))
            CHECK(!posix_spawn(&child, argv[0], NULL, NULL, (char *[]){argv[0], argument, NULL}, environ), "no child");
        if (IS("confine"))
            confine(n);
        if (IS("exit"))
            exit(n);
        if (!child)
            say("ok");
    }
}
