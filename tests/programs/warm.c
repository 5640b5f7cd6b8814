// Makes the same calls in rounds, so that they take every fast path, and changes who subscribes to them between the rounds.
#include "common.h"
#include <agent.h>
#include <signal.h>

enum { CALLS = 100 };
static int heard;

__attribute__((noipa)) void tick(void)
{
    kept = realloc(malloc(40), 50), free(kept);
    kept = calloc(6, 10), free(kept), kept = NULL;
}

__attribute__((noipa)) static int round_of_calls(void)
{
    heard = 0;
    for (volatile int i = 0; i < CALLS; i++)
        tick();
    return heard;
}

static int hear(struct agent_event *event, void *unused) { return heard++, 0; }

static void listen_to(int64_t handle, int events)
{
    int count = round_of_calls();
    CHECK(handle > 0 && count == events * CALLS, "%d events of %d", count, events * CALLS);
    agent_unsubscribe(handle);
    CHECK(round_of_calls() == 0, "events after the end");
}

int main(int argc, char **argv)
{
    round_of_calls();
    if (!strcmp(argv[1], "heap")) {
        listen_to(agent_subscribe(AGENT_ALLOC | AGENT_FREE, 0, 0, hear, NULL, NULL), 6);
    } else if (!strcmp(argv[1], "calls")) {
        listen_to(agent_subscribe(AGENT_ENTER | AGENT_EXIT, 0, 0, hear, NULL, NULL), 2);
        listen_to(agent_attach("tick", 0, hear, NULL, NULL, NULL, 0), 2);
    } else if (!strcmp(argv[1], "malloc")) {
        listen_to(agent_attach("libc.so*!calloc", 0, hear, NULL, NULL, NULL, 0), 2);
    } else {
        agent_record_calls(0), round_of_calls(), agent_record_calls(1), round_of_calls();
        agent_record_thread_calls(0), round_of_calls(), agent_record_thread_calls(1), round_of_calls();
        raise(SIGUSR1), round_of_calls(), raise(SIGUSR1), round_of_calls();
        pid_t child = fork();
        if (!child)
            round_of_calls(), _exit(0);
        reap(child, 0, "the child");
    }
}
