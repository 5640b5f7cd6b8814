// Marks regions, and turns recording off and on. It links nothing.
#include "common.h"
#include <agent.h>
#include <signal.h>

#define TRACED __attribute__((noipa))
static volatile int sink;

TRACED void quick(void) { sink = 1; }
TRACED void allocating(void) { kept = malloc(7003), sink = 0; }
TRACED void slow(void) { usleep(300000), sink = 0; }
TRACED void outer(void) { quick(), allocating(), slow(), sink = 0; }
TRACED void hidden(void) { sink = 2; }
TRACED void shown(void) { sink = 3; }
TRACED void *elsewhere(void *unused) { return shown(), unused; }

int main(int argc, char **argv)
{
    agent_region_enter("set up");
    outer();
    agent_region_exit("set up");

    agent_record_thread_calls(0);
    hidden();
    in_thread(elsewhere, NULL);
    agent_record_thread_calls(1);
    agent_record_calls(0);
    in_thread(elsewhere, NULL);
    agent_record_calls(1);
    shown();

    if (argc > 1 && !strcmp(argv[1], "signal")) {
        raise(SIGUSR1), hidden();
        raise(SIGUSR1), shown();
    } else if (argc > 1) {
        pid_t child = fork();
        if (!child)
            shown(), raise(SIGTERM);
        waitpid(child, NULL, 0);
    }
    puts("ok");
}
