// flags: -fno-plt -Wl,-z,relro,-z,now
#include <stdlib.h>

static void *(*const table[])(size_t) = { malloc, valloc };

void *direct(size_t size) { return malloc(size); }
void *by_table(int slot, size_t size) { return table[slot](size); }
const void *table_address(void) { return table; }
