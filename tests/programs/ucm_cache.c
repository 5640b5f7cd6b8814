/* Loses a large block, and prints whether UCM said so. With an argument it first turns events off in the global options. */
#include "common.h"
#include <ucm/api/ucm.h>

/* libucm exports it, and its header has declared it differently from version to version. */
void start_library(void) __asm__("ucm_library_init");

static char *volatile middle;
static volatile int heard;

static void on_event(ucm_event_type_t type, ucm_event_t *event, void *unused)
{
    heard |= (size_t)(middle - (char *)event->vm_unmapped.address) < event->vm_unmapped.size;
}

int main(int argc, char **argv)
{
    start_library();
    CHECK(ucm_global_opts.alloc_alignment == 16, "the alignment is %zu", ucm_global_opts.alloc_alignment);
    ucm_global_opts.enable_events = argc == 1;
    if (ucm_set_event_handler(UCM_EVENT_VM_UNMAPPED, 0, on_event, NULL) != UCS_OK)
        return puts("refused"), 0;
    kept = malloc(64 << 20);
    middle = (char *)kept + (32 << 20);
    free(kept);
    puts(heard ? "heard" : "missed");
}
