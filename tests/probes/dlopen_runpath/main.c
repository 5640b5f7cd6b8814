/* A library opens a plugin by bare name, found only through that library's own RUNPATH. A tool must
 * not change which object the loader takes for the caller of dlopen. */
// flags: -lloader
// expect: malloc 701314
#include "common.h"

int load_leaf(const char **why);

int main(void)
{
    const char *why = "wrong answer";
    CHECK(load_leaf(&why) == 41, "plugin: %s", why);
    puts("ok");
    return 0;
}
