/* Counts the bytes that a program gives back to the kernel, and prints that as it exits.
 *
 *     cc -shared -fPIC -I agent/include examples/unmapped.c -o libunmapped.so
 *     inject-run --subscriber libunmapped.so ./app
 */
#include <agent.h>
#include <stdio.h>
#include <stdlib.h>

static size_t given_back;

static int add_up(struct agent_event *event, void *context)
{
    *(size_t *)context += event->size;
    return 0;
}

static void print(void)
{
    agent_lock();
    size_t bytes = given_back;
    agent_unlock();
    fprintf(stderr, "given back: %zu bytes\n", bytes);
}

int agent_subscriber_v1(void)
{
    return agent_subscribe(AGENT_UNMAP, 0, AGENT_LOCKED, add_up, &given_back, NULL) < 0 || atexit(print);
}
