/* Reaches dlopen by a tail jump, for a plugin that only the program's RUNPATH finds, then runs a
 * million mutual tail calls. A tool must not become dlopen's caller, nor grow with each hop. */
// flags: -Wl,--enable-new-dtags,-rpath,$ORIGIN/private
// expect: malloc 785833
#include <dlfcn.h>
#include <stdio.h>

__attribute__((noinline)) void *load(const char *name) { return dlopen(name, RTLD_NOW); }

static volatile long hops;
long pong(long left);
__attribute__((noinline)) long ping(long left) { hops++; return left ? pong(left - 1) : hops; }
__attribute__((noinline)) long pong(long left) { hops++; return left ? ping(left - 1) : hops; }

int main(void)
{
    if (!load("libplugin.so"))
        return printf("%s\n", dlerror()), 1;
    if (ping(1000000) != 1000001)
        return printf("%ld hops\n", hops), 1;
    puts("ok");
    return 0;
}
