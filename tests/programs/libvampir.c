// VampirTrace hooks that write a line for each call.
#include "common.h"
#include <stdint.h>

static char *names[100];

// libadapt replaces this function of OpenMP's.
int omp_get_dynamic(void) { return 1; }

void adapt_vt_ext_open(void) { dprintf(2, "open\n"); }
void adapt_vt_ext_close(void) { dprintf(2, "close\n"); }
void adapt_vt_ext_reset(void) { dprintf(2, "reset\n"); }
void adapt_vt_ext_close_on_signal(void) { dprintf(2, "close_on_signal\n"); }
void adapt_vt_ext_vt_trace_on(uint32_t tid, uint8_t mark) { dprintf(2, "%u on\n", tid); }
void adapt_vt_ext_vt_trace_off(uint32_t tid, uint8_t mark, uint8_t permanent) { dprintf(2, "%u off\n", tid); }
void adapt_vt_ext_exit(uint32_t tid, uint64_t *time) { dprintf(2, "%u exit\n", tid); }

void adapt_vt_ext_def_region(uint32_t tid, const char *name, uint32_t file, uint32_t first, uint32_t last,
                             const char *group, uint8_t type, uint32_t id)
{
    names[id] = strdup(name);
    dprintf(2, "%u define %s %x %x %x %s %u\n", tid, name, file, first, last, group, type);
}

void adapt_vt_ext_enter(uint32_t tid, uint64_t *time, uint32_t id)
{
    static uint64_t before;
    CHECK(*time > before, "time stands still");
    before = *time;
    dprintf(2, "%u enter %s\n", tid, names[id]);
}
