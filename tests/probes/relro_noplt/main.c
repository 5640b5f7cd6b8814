/* Built with full RELRO and no PLT; calls malloc through the GOT and through a constant table. A
 * tool must see both calls, and leave RELRO read-only and the program's code unwritable. */
// flags: -fno-plt -Wl,-z,relro,-z,now -lhard
// expect: malloc 740408
// expect: malloc 740719
#include "common.h"
#include <stdint.h>

extern char _DYNAMIC[];
void *direct(size_t size);
void *by_table(int slot, size_t size);
const void *table_address(void);

int main(void)
{
    kept = direct(740408);
    CHECK(kept, "no block through the GOT");
    kept = by_table(0, 740719);
    CHECK(kept, "no block through the table");

    uintptr_t spots[2] = { (uintptr_t)table_address(), (uintptr_t)_DYNAMIC };
    char line[4400], mode[8];
    unsigned long from, to;
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps, "cannot read the mappings");
    while (fgets(line, sizeof line, maps) && sscanf(line, "%lx-%lx %7s", &from, &to, mode) == 3) {
        line[strcspn(line, "\n")] = 0;
        for (int i = 0; i < 2; i++)
            CHECK(spots[i] < from || spots[i] >= to || mode[1] != 'w', "RELRO is writable: %s", line);
        int ours = strstr(line, "/main") || strstr(line, "/libhard.so") || strstr(line, "/libc.so");
        CHECK(!ours || mode[1] != 'w' || mode[2] != 'x', "code is writable: %s", line);
    }
    puts("ok");
    return 0;
}
