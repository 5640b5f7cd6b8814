/* Starts itself with vfork and with posix_spawn, and fails one exec in a vfork child.
 * A tool must not spoil the parent from a child that shares its memory, and should follow the exec. */
// expect: malloc 715530
// expect: malloc 715841
// expect: malloc 716152
#include "common.h"
#include <spawn.h>

int main(int argc, char **argv)
{
    if (argc > 1) {
        kept = malloc(argv[1][0] == 'v' ? 715530 : 715841);
        return kept ? 5 : 1;
    }
    char *self = strdup(beside("main"));
    char *by_vfork[] = { self, "vfork", NULL }, *by_spawn[] = { self, "spawn", NULL };

    pid_t pid = vfork();
    if (pid == 0) {
        execv(self, by_vfork);
        _exit(127);
    }
    reap(pid, 5, "vfork and exec");

    pid = vfork();
    if (pid == 0) {
        execv("/nonexistent/program", by_vfork);
        _exit(127);
    }
    reap(pid, 127, "vfork and failed exec");

    pid_t spawned;
    CHECK(!posix_spawn(&spawned, self, NULL, NULL, by_spawn, environ), "posix_spawn failed");
    reap(spawned, 5, "posix_spawn");

    kept = malloc(716152);
    puts("ok");
    return 0;
}
