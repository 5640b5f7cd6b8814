/* Opens a library with RTLD_DEEPBIND and passes heap blocks both ways across that border. A tool
 * must keep one heap and the library's own bindings, and still see its allocations. */
// flags: -rdynamic
// expect: malloc 704868
#include "common.h"

/* Absolute path of a file in the program's own folder. */
int whose(void) { return 1; }

int main(void)
{
    void *h = dlopen(beside("libdeep.so"), RTLD_LAZY | RTLD_DEEPBIND);
    CHECK(h, "dlopen: %s", dlerror());
    int (*ask)(void) = dlsym(h, "ask");
    char *(*trade)(char *) = dlsym(h, "trade");
    CHECK(ask && trade, "symbols missing");
    CHECK(ask() == 2, "the library was bound to the program's function");
    char *back = trade(strdup("handed over"));
    CHECK(back && !strcmp(back, "handed over"), "block came back changed");
    free(back);
    puts("ok");
    return 0;
}
