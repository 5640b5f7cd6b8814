// Loads libtree.so in the way that its argument names, and calls it.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

static volatile int steps;

// The library has a function of this name too.
__attribute__((noipa)) static void advance(void) { steps++; }

int main(int argc, char **argv) {
    const char *way = argc > 1 ? argv[1] : "";
    char path[64] = "./libtree.so";
    if (*way) {
        int is_in_memory = !strcmp(way, "memory");
        int copy = is_in_memory ? memfd_create("tree", 0) : creat("unpacked.so", 0700);
        if (sendfile(copy, open(path, O_RDONLY), NULL, 1 << 30) <= 0 || unlink(path)) return 1;
        snprintf(path, sizeof path, is_in_memory ? "/proc/self/fd/%d" : "./unpacked.so", copy);
    }
    void *library = dlopen(path, RTLD_NOW);
    if (!library) return 2;
    if (!strcmp(way, "deleted")) unlink(path);
    ((void (*)(void))dlsym(library, "build_tree"))();
    advance();
    advance();
}
