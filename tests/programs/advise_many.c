/* Drops the pages of two ranges with one process_madvise. Prints how many ranges have lost theirs: none before Linux 6.13. */
#include "common.h"
#include <sys/syscall.h>
#include <sys/uio.h>

enum { UNIT = 192 << 10 };

int main(void)
{
    char *area = memset(map_anonymous(4 * UNIT), 1, 4 * UNIT);
    struct iovec ranges[] = {{area, UNIT}, {area + 2 * UNIT, UNIT}};
    long self = syscall(SYS_pidfd_open, getpid(), 0);
    syscall(SYS_process_madvise, self, ranges, 2, MADV_COLD, 0);
    syscall(SYS_process_madvise, self, ranges, 2, MADV_DONTNEED, 0);
    printf("%d\n", !((volatile char *)area)[0] + !((volatile char *)area)[2 * UNIT]);
}
