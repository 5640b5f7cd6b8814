/* Passes system calls memory that cannot be read to its end. Each must fail with EFAULT. */
#include "common.h"
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/syscall.h>

#define FAULTS(call) CHECK((errno = 0, call) == -1 && errno == EFAULT, "%s: %s", #call, strerror(errno))

int main(void)
{
    long page = sysconf(_SC_PAGESIZE);
    char *start = map_anonymous(2 * page);
    char *end = start + page;
    mprotect(end, page, PROT_NONE);
    char *words[] = {"/bin/true", NULL};
    char *wild[] = {"A=1", end, NULL};
    char *endless[] = {end - 5, NULL};

    FAULTS(execve(words[0], words, (char **)end));
    FAULTS(execve(words[0], words, wild));
    memset(start, 'x', page);
    FAULTS(execve(words[0], words, endless));
    FAULTS(execve(end - 5, words, environ));
    FAULTS(syscall(SYS_execveat, AT_FDCWD, words[0], words, endless, 0));
    ((char **)end)[-1] = "A=1";
    FAULTS(execve(words[0], words, (char **)end - 1));

    memset(start, 0, page);
    FAULTS(syscall(SYS_rt_sigaction, SIGSEGV, end - 8, NULL, 8));
    FAULTS(syscall(SYS_rt_sigaction, SIGSEGV, end - 3, NULL, 8));
    FAULTS(syscall(SYS_seccomp, 1, 0, end - 3));
    CHECK(syscall(SYS_clone3, end - 3, 64) == -1, "clone3 worked");
    CHECK(syscall(SYS_process_madvise, -1, end - 3, 1, MADV_DONTNEED, 0) == -1, "process_madvise worked");
    puts("ok");
}
