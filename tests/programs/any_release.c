/* A subscriber that is built with one release's agent.h, and run with another's libagent.so. */
#include "common.h"
#include <agent.h>

#ifdef AGENT_VERSION
#pragma weak agent_version
#endif

static volatile int heard;

static int count(struct agent_event *event, void *context)
{
    heard += event->size == 7401 && !strcmp(event->name, context);
    return 0;
}

int main(void)
{
    int64_t blocks = agent_subscribe(AGENT_ALLOC, 0, AGENT_LOCKED, count, "malloc", NULL);
    int64_t ranges = agent_subscribe(AGENT_MAP, 0, 0, count, "mmap", NULL);
    void *volatile block = malloc(7401);
    CHECK(block && mmap(NULL, 7401, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED, "no memory");
    agent_unsubscribe(blocks);
    agent_unsubscribe(ranges);
    printf("%d events of %zu bytes\n", heard, sizeof(struct agent_event));
#ifdef AGENT_VERSION
    printf("version %u\n", agent_version ? agent_version() : 1);
#endif
    return 0;
}
