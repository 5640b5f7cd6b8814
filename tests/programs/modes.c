/* Puts itself in a mode that the agent's own work would trip, and then allocates more than a ring holds, on two threads.
 * Usage: modes mlockall | counter | lenient | refusing | trapping | strict | unmap | child | forkless */
#include "common.h"
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

static void *work(void *unused)
{
    for (int round = 0; round < 50000; round++)
        free(kept = malloc(701));
    return NULL;
}

/* Gives one system call an action. A clone that starts a thread is always allowed. */
static void filter(int number, unsigned action)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 16),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, number == SYS_clone ? CLONE_THREAD : 0, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, action),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {6, steps};
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program), "no filter");
}

static volatile sig_atomic_t traps;

static void note_trap(int signal)
{
    traps++;
}

/* A vfork child's filter is not its parent's, and neither is libseccomp's test for the system call. */
static void filter_in_child(void)
{
    CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_STRICT, 1, NULL), "a flag was accepted");
    pid_t pid = vfork();
    if (!pid) {
        filter(SYS_fallocate, SECCOMP_RET_KILL_PROCESS);
        _exit(0);
    }
    reap(pid, 0, "the filtered child");
    CHECK(!system("true"), "no shell");
}

static void lock_memory(void)
{
    /* Root gives up the capability that lifts the limit. */
    unsigned header[2] = {0x20080522, 0}, sets[6];
    CHECK(!syscall(SYS_capget, header, sets), "capget");
    sets[0] &= ~(1u << 14);
    struct rlimit limit;
    getrlimit(RLIMIT_MEMLOCK, &limit);
    limit.rlim_cur = 7 << 20;
    CHECK(!syscall(SYS_capset, header, sets) && !setrlimit(RLIMIT_MEMLOCK, &limit), "needs an RLIMIT_MEMLOCK of 7 MiB");

    void *large = map_anonymous(16 << 20);
    CHECK(mlockall(MCL_CURRENT) && errno == ENOMEM, "more than the limit was locked");
    munmap(large, 16 << 20);
    char *range = map_anonymous(1 << 20);
    CHECK(!mlockall(MCL_CURRENT | MCL_FUTURE), "mlockall: %s", strerror(errno));
    CHECK(madvise(range, 1 << 20, MADV_DONTNEED), "an old range is not locked");
    CHECK(madvise(map_anonymous(1 << 20), 1 << 20, MADV_DONTNEED), "a new range is not locked");

    /* It uses all of the limit but what its second thread needs, which is less than a ring. */
    void *spare = map_anonymous(384 << 10);
    for (size_t bytes = 0; bytes < limit.rlim_cur; bytes += 16 << 10)
        kept = mmap(NULL, 16 << 10, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    munmap(spare, 384 << 10);
}

/* Unmaps the rings, as stress-ng does, together with a page of its own next to them where that is free. */
static void unmap_rings(void)
{
    char line[4352];
    int count = 0;
    long page = sysconf(_SC_PAGESIZE);
    FILE *maps = fopen("/proc/self/maps", "r");
    for (char *start, *end; fgets(line, sizeof line, maps);)
        if (strstr(line, ".rings") && sscanf(line, "%p-%p", (void **)&start, (void **)&end) == 2) {
            char *own = mmap(start - page, page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
            start = own == start - page ? own : start;
            CHECK(!mprotect(start, end - start, PROT_NONE) && !munmap(start, end - start), "it failed");
            CHECK(start != own || msync(own, page, MS_ASYNC), "its own page is left");
            count++;
        }
    CHECK(count, "there are no rings");
    /* These cover the rings and everything else, and are refused as a whole. */
    CHECK(munmap(NULL, ~0ul) && munmap(NULL, ~0ul / 2) && mprotect(NULL, ~0ul / 2, PROT_NONE), "one was accepted");
    CHECK(madvise(NULL, ~0ul, MADV_DONTNEED) && errno == EINVAL, "madvise was accepted");
}

int main(int argc, char **argv)
{
    const char *mode = argv[1];
    free(kept = malloc(701));
    if (!strcmp(mode, "strict")) {
        CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT), "no strict mode");
        work(NULL);
        syscall(SYS_exit, write(1, "ok\n", 3) != 3);
    }
    if (!strcmp(mode, "mlockall"))
        lock_memory();
    if (!strcmp(mode, "counter"))
        CHECK(!prctl(PR_SET_TSC, PR_TSC_SIGSEGV), "the counter stays");
    if (!strcmp(mode, "lenient"))
        filter(SYS_ptrace, SECCOMP_RET_KILL_PROCESS);
    if (!strcmp(mode, "refusing"))
        filter(SYS_openat, SECCOMP_RET_ERRNO | EPERM);
    if (!strcmp(mode, "trapping"))
        filter(SYS_openat, SECCOMP_RET_TRAP);
    if (!strcmp(mode, "child"))
        filter_in_child();
    if (!strcmp(mode, "forkless")) {
        signal(SIGSYS, note_trap);
        filter(SYS_clone, SECCOMP_RET_TRAP);
        syscall(SYS_clone, (long)SIGCHLD, 0L, 0L, 0L, 0L);
        CHECK(traps == 1, "the handler did not run");
    }
    if (!strcmp(mode, "unmap"))
        unmap_rings();

    pthread_attr_t small;
    pthread_t thread;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 256 << 10);
    work(NULL);
    kept = malloc(7001);
    usleep(200000);
    CHECK(!pthread_create(&thread, &small, work, NULL) && !pthread_join(thread, NULL), "no thread");
    kept = malloc(7002);
    puts("ok");
}
