/* Closes every descriptor above 2 as a daemon does, then opens files that reuse the numbers. A tool
 * must not write into those files, hold on to low numbers, or lose its recording. */
// expect: malloc 717307
#include "common.h"
#include <sys/stat.h>
#include <sys/syscall.h>

int main(void)
{
    churn(1000);
    for (int fd = 3; fd < 1024; fd++)
        close(fd);
#ifdef SYS_close_range
    syscall(SYS_close_range, 3u, ~0u, 0u);
#endif
    for (int want = 3; want < 19; want++) {
        int fd = memfd_create("own", 0);
        CHECK(fd == want, "new file got descriptor %d, not %d", fd, want);
    }
    kept = malloc(717307);
    churn(50000);
    usleep(50000);
    for (int fd = 3; fd < 19; fd++) {
        struct stat st;
        CHECK(!fstat(fd, &st), "descriptor %d was closed behind the program's back", fd);
        CHECK(st.st_size == 0, "%ld foreign bytes in descriptor %d", (long)st.st_size, fd);
    }
    puts("ok");
    return 0;
}
