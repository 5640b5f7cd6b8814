/* Subscribes to mappings and unmappings and does nothing: through libucm's interface with -DUCM, and
 * otherwise through the agent's. */
#include <stdlib.h>
#ifdef UCM
#include <ucm/api/ucm.h>
static void ignore(ucm_event_type_t type, ucm_event_t *event, void *unused) {}
#define SUBSCRIBED() (ucm_set_event_handler(UCM_EVENT_VM_MAPPED | UCM_EVENT_VM_UNMAPPED, 0, ignore, NULL) == UCS_OK)
#else
#include <agent.h>
static int ignore(struct agent_event *event, void *unused) { return 0; }
#define SUBSCRIBED() (agent_subscribe(AGENT_MAP | AGENT_UNMAP, 0, 0, ignore, NULL, NULL) > 0)
#endif

__attribute__((constructor)) static void start(void)
{
    if (!SUBSCRIBED())
        abort();
}
