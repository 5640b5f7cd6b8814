/* Subscribes, and at once unsubscribes. */
#include <agent.h>

static int ignore(struct agent_event *event, void *context) { return 0; }

void listen_briefly(void) { agent_unsubscribe(agent_subscribe(AGENT_UNMAP, 0, 0, ignore, NULL, NULL)); }
