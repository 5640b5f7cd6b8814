/* A subscriber that prints, for each unmapping, how much of the range it can still see: its start, its
 * size, whether it is mapped, and how many of its pages are in memory. */
#include "common.h"
#include <agent.h>

static int look(struct agent_event *event, void *unused)
{
    size_t first = event->address & ~4095UL, pages = (event->address + event->size - first + 4095) / 4096, resident = 0;
    unsigned char *present = malloc(pages);
    int mapped = !mincore((void *)first, pages * 4096, present);
    for (size_t page = 0; mapped && page < pages; page++)
        resident += present[page] & 1;
    free(present);
    char line[100];
    return write(2, line, sprintf(line, "%lu %zu %d %zu\n", event->address, event->size, mapped, resident)) < 0;
}

int agent_subscriber_v1(void) { return agent_subscribe(AGENT_UNMAP, 0, 0, look, NULL, NULL) < 0; }
