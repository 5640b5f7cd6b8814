/* Runs code with a thread pointer that is not libc's, as sandboxes do. The code maps memory and calls a function of its own.
 * Usage: foreign_thread zeros | concurrent | null | unseen | switched. Built with -z now, since the loader needs libc's pointer. */
#include "common.h"
#include <sched.h>
#include <sys/syscall.h>

enum { BYTES = 64 << 10 };
static _Alignas(64) char stack[BYTES], storage[2 * BYTES];

__attribute__((noipa)) int own_function(int value)
{
    return value * value + stack[0] + storage[0];
}

static int work(void *unused)
{
    char *range = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (range == MAP_FAILED)
        return 1;
    *range = (char)own_function(3);
    return *range != 9 || syscall(SYS_munmap, range, 8192L) ? 2 : 0;
}

/* Sets the thread pointer, through libc or not, and returns the old one. */
static void *swap_pointer(void *new, int through_libc)
{
    void *old;
#ifdef __x86_64__
    long result;
    __asm__ volatile("syscall" : "=a"(result) : "a"(SYS_arch_prctl), "D"(0x1003), "S"(&old) : "rcx", "r11", "memory");
    if (through_libc)
        syscall(SYS_arch_prctl, 0x1002, new);
    else
        __asm__ volatile("syscall" : "=a"(result) : "a"(SYS_arch_prctl), "D"(0x1002), "S"(new) : "rcx", "r11", "memory");
#else
    __asm__ volatile("mrs %0, tpidr_el0\nmsr tpidr_el0, %1" : "=&r"(old) : "r"(new) : "memory");
#endif
    return old;
}

int main(int argc, char **argv)
{
    const char *way = argv[1];
    for (int round = 0; round < 3; round++)
        CHECK(!work(NULL), "it fails with libc's pointer");
    if (!strcmp(way, "unseen") || !strcmp(way, "switched")) {
        int through_libc = way[0] == 's';
        void *own = swap_pointer(through_libc ? NULL : storage + BYTES, through_libc);
        int result = work(NULL);
        swap_pointer(own, through_libc);
        CHECK(!result, "it returned %d", result);
    } else {
        int flags = CLONE_VM | CLONE_SETTLS | SIGCHLD | (strcmp(way, "concurrent") ? CLONE_VFORK : 0);
        reap(clone(work, stack + BYTES, flags, NULL, NULL, strcmp(way, "null") ? storage + BYTES : NULL, NULL), 0, way);
    }
    for (size_t index = 0; index < sizeof storage; index++)
        CHECK(!storage[index], "its storage was written to");
    kept = malloc(7001);
    puts("ok");
}
