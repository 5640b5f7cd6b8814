// flags: -Wl,--enable-new-dtags,-rpath,$ORIGIN/private
#include <dlfcn.h>

int load_leaf(const char **why)
{
    void *h = dlopen("libleaf.so", RTLD_NOW);
    int (*leaf)(void) = h ? (int (*)(void))dlsym(h, "leaf") : 0;
    if (!leaf) {
        *why = dlerror();
        return -1;
    }
    return leaf();
}
