/* A subscriber that says when 7,003 pages are mapped, and allocates to do so. */
#include "serving.h"

#include <agent.h>

static int announce(struct agent_event *event, void *context)
{
    if (event->size == 7003ul * getpagesize())
        say(kept = strdup("mapped"));
    return 0;
}

int agent_subscriber_v1(void) { return agent_subscribe(AGENT_MAP, 0, 0, announce, NULL, NULL) < 0; }
