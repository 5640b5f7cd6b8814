/* Subscribes, and has UCX patch the same function: first if there is an argument. Everyone prints what they hear. */
// flags: -lucm -lucs
#include "api.h"
#include <agent.h>

/* UCX exports this, and does not install its header. */
int ucm_bistro_patch(void *function, void *hook, const char *symbol, void **original, void *restore_point);

static __typeof__(cuMemCreate) *original;

static CUresult for_ucx(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties, unsigned long long flags)
{
    dprintf(1, "ucx hears of %zu\n", size);
    return original(handle, size, properties, flags);
}

static int hear(struct agent_event *event, void *context)
{
    dprintf(1, "we hear of %s, %zu on %d\n", event->name, event->size, (int)event->device);
    return 0;
}

int main(int argc, char **argv)
{
    CUcontext context;
    CUmemGenericAllocationHandle handle;
    if (argc > 1) OK(ucm_bistro_patch(cuMemCreate, for_ucx, "cuMemCreate", (void **)&original, NULL));
    CHECK(agent_subscribe(AGENT_GPU_ALLOC | AGENT_GPU_FREE, 0, 0, hear, NULL, NULL) > 0, "no subscription");
    if (argc == 1) OK(ucm_bistro_patch(cuMemCreate, for_ucx, "cuMemCreate", (void **)&original, NULL));
    OK(cuCtxCreate_v2(&context, 0, 0));
    OK(cuMemCreate(&handle, 4096, &(CUmemAllocationProp){.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = 1}}, 0));
    OK(cuMemRelease(handle));
}
