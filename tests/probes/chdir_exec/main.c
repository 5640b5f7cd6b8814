/* Moves into a new empty folder and runs itself from there. A tool must not resolve its own paths
 * against the new working directory: the folder has to stay empty and the recording whole. */
// expect: malloc 719084
// expect: malloc 719395
#include "common.h"

/* Absolute path of a file in the program's own folder. */
int main(int argc, char **argv)
{
    (void)argv;
    if (argc > 1) {
        kept = malloc(719395);
        return kept ? 0 : 1;
    }
    char dir[] = "/tmp/chdir-case-XXXXXX";
    CHECK(mkdtemp(dir) && !chdir(dir), "cannot enter a new folder");
    kept = malloc(719084);
    churn(20000);
    const char *self = beside("main");
    pid_t pid = fork();
    if (pid == 0) {
        execl(self, self, "child", (char *)NULL);
        _exit(127);
    }
    reap(pid, 0, "child in the new folder");
    CHECK(!chdir("/") && !rmdir(dir), "files appeared in %s", dir);
    puts("ok");
    return 0;
}
