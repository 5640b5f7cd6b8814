/* The plug-in of roots.c. */
// flags: -O0 -Wl,-z,now
#include <stdlib.h>

static void *state;

void plugin_start(void) { state = calloc(1, 400000); }
