/* Runs its arguments, and then loses 4,800 bytes. */
// flags: -O0 -Wl,-z,now
#include "scrub.h"
#include <sys/wait.h>
#include <unistd.h>

static void lose_options(void) { memset(malloc(4800), 0, 4800); }

int main(int argc, char **argv) {
    int status;
    if (fork() == 0) {
        execv(argv[1], argv + 1);
        _exit(127);
    }
    wait(&status);
    lose_options();
    scrub();
    return status != 0;
}
