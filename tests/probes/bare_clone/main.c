/* Makes children in the ways that run no fork handler: the system call, _Fork, and clone with and
 * without shared memory. A tool must notice each, and keep a child's events out of the parent's ring. */
// expect: malloc 740001
// expect: malloc 740002
// expect: malloc 740003
// expect: mmap 741376
// expect: malloc 740005
#include "common.h"
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>

#if !__GLIBC_PREREQ(2, 34)
#define _Fork() syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0)
#endif

enum { STACK_BYTES = 1 << 18 };

static int allocate(void *size)
{
    churn(30000);
    kept = malloc((size_t)size);
    return 0;
}

static int map(void *length)
{
    for (int i = 0; i < 10000; i++)
        munmap(map_anonymous(4096), 4096);
    kept = map_anonymous((size_t)length);
    return 0;
}

static void beside_parent(pid_t pid, const char *what)
{
    churn(30000);
    reap(pid, 0, what);
}

int main(void)
{
    churn(10);
    pid_t pid = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    if (!pid)
        _exit(allocate((void *)740001));
    beside_parent(pid, "the system call");
    if (!(pid = _Fork()))
        _exit(allocate((void *)740002));
    beside_parent(pid, "_Fork");
    char *top = map_anonymous(STACK_BYTES) + STACK_BYTES;
    beside_parent(clone(allocate, top, SIGCHLD, (void *)740003), "clone");
    beside_parent(clone(map, top, CLONE_VM | SIGCHLD, (void *)741376), "clone with shared memory");
    kept = malloc(740005);
    puts("ok");
    return 0;
}
