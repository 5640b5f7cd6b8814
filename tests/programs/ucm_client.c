/* Asks UCX for unmappings, loses memory in several ways, and checks that UCX reported each. Prints the
 * addresses. It opens UCX itself, so that a test can load it before or after the agent starts. */
#include "common.h"
#include <malloc.h>
#include <ucm/api/ucm.h>

static char *volatile watched;
static volatile int heard;

static void on_event(ucm_event_type_t type, ucm_event_t *event, void *unused)
{
    char *start = event->vm_unmapped.address;
    heard |= start <= watched && watched < start + event->vm_unmapped.size;
}

#define LOSE(address, how) \
    do { heard = 0; watched = (address); how; CHECK(heard, "UCX missed %s", #how); printf("%p\n", watched); } while (0)

int main(void)
{
    __typeof__(ucm_set_event_handler) *subscribe = symbol_of(dlopen("libucs.so.0", RTLD_NOW | RTLD_GLOBAL), "ucm_set_event_handler");
    CHECK(subscribe(UCM_EVENT_VM_UNMAPPED, 0, on_event, NULL) == UCS_OK, "UCX cannot install its hooks");
    char *range = map_anonymous(4 << 20);
    LOSE(range, munmap(range, 1 << 20));
    LOSE(range + (1 << 20), madvise(watched, 1 << 20, MADV_DONTNEED));
    LOSE(range + (3 << 20), kept = mremap(range + (2 << 20), 2 << 20, 4096, 0));
    kept = malloc(64 << 20);
    LOSE((char *)kept + (32 << 20), free(kept));
    mallopt(M_MMAP_THRESHOLD, 16 << 20);
    mallopt(M_TRIM_THRESHOLD, 1 << 20);
    kept = malloc(8 << 20);
    LOSE((char *)kept + (6 << 20), free(kept));
    kept = map_anonymous(749568);
    return 0;
}
