/* Loads and unloads two libraries of equal size in turn, so each lands where the other was. A tool
 * must let them unload, and must not take a new library for one it has already patched. */
// expect: malloc 706645
// expect: malloc 706956
#include "common.h"

/* Absolute path of a file in the program's own folder. */
static void visit(const char *name, int want, int mark)
{
    void *h = dlopen(beside(name), RTLD_NOW);
    CHECK(h, "dlopen: %s", dlerror());
    int (*work)(int) = dlsym(h, "work");
    CHECK(work, "%s has no work()", name);
    int got = work(mark);
    CHECK(got == want, "%s gave %d, not %d", name, got, want);
    dlclose(h);
    CHECK(!dlopen(beside(name), RTLD_NOW | RTLD_NOLOAD), "%s stayed loaded", name);
}

int main(void)
{
    for (int i = 0; i < 10; i++) {
        visit("libone.so", 100, 0);
        visit("libtwo.so", 200, i == 9);
    }
    visit("libone.so", 100, 0);
    visit("libone.so", 100, 1);
    puts("ok");
    return 0;
}
