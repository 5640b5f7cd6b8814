/* Asks UCM for GPU memory, with what exists already, and prints each event. Its driver is a reserved range and HIP's stand-in. */
#include "../cuda/hip.h"
#include <ucm/api/ucm.h>

static char *reserved;

static void on_event(ucm_event_type_t type, ucm_event_t *event, void *unused)
{
    const char *start = event->mem_type.address;
    if (event->mem_type.mem_type != UCS_MEMORY_TYPE_UNKNOWN)
        dprintf(2, "%s %zu %s\n", type == UCM_EVENT_MEM_TYPE_ALLOC ? "alloc" : "free", event->mem_type.size, ucs_memory_type_names[event->mem_type.mem_type]);
    else if (start <= reserved && reserved < start + event->mem_type.size)
        dprintf(2, "existing\n");
}

int main(void)
{
    void *block;
    reserved = mmap(NULL, 1 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    OK(ucm_set_event_handler(UCM_EVENT_MEM_TYPE_ALLOC | UCM_EVENT_MEM_TYPE_FREE | UCM_EVENT_FLAG_EXISTING_ALLOC, 0, on_event, NULL));
    OK(hipMalloc(&block, 1000)); OK(hipFree(block));
    OK(hipMallocManaged(&block, 2000, hipMemAttachGlobal));
    OK(hipHostMalloc(&block, 3000, 0));
}
