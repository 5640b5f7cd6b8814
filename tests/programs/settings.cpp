// Prints what the setting that its argument names does to a program.
#include "common.h"
#include <cstdint>
#include <malloc.h>

static void alignment()
{
    uintptr_t all = 0;
    for (size_t size = 1; size < 300000; size = size * 3 + 1) {
        void *posix;
        char *grown = (char *)memset(malloc(size), 7, size), *zeroed = (char *)calloc(size, 1), *made = new char[size];
        all |= (uintptr_t)grown | (uintptr_t)zeroed | (uintptr_t)made;
        grown = (char *)realloc(grown, size * 5);
        CHECK(grown[size - 1] == 7 && !zeroed[size - 1] && !posix_memalign(&posix, 32, size), "the contents are wrong");
        all |= (uintptr_t)grown | (uintptr_t)posix | (uintptr_t)(kept = new long);
        delete (long *)kept, delete[] made, free(grown), free(memset(zeroed, 1, size)), free(posix);
    }
    printf("%lu\n", all & -all);
}

static void *work(void *) { churn(200000); pause(); return nullptr; }

int main(int argc, char **argv)
{
    pthread_t thread;
    if (!strcmp(argv[1], "align")) alignment();
    if (!strcmp(argv[1], "threshold")) kept = malloc(1 << 20), free(kept), kept = malloc(1 << 19), printf("%d\n", mallinfo2().hblks > 0);
    if (!strcmp(argv[1], "ways")) kept = malloc(7001), kept = ((void *(*)(size_t))dlsym(RTLD_DEFAULT, "malloc"))(7002);
    if (!strcmp(argv[1], "unload")) {
        void *library = dlopen("./libbrief.so", RTLD_LAZY);
        ((void (*)())symbol_of(library, "listen_briefly"))(), dlclose(library);
        printf("%d\n", dlopen("./libbrief.so", RTLD_LAZY | RTLD_NOLOAD) != nullptr);
    }
    if (!strcmp(argv[1], "sleep")) {
        timespec before, after;
        for (int i = 0; i < 2; i++) // The first round warms the stacks up.
            clock_gettime(CLOCK_MONOTONIC, &before), kept = malloc(7002 + i), sleep(2 * i), kept = malloc(7002 + i), clock_gettime(CLOCK_MONOTONIC, &after);
        printf("%ld\n", (after.tv_sec - before.tv_sec) * 1000000000 + after.tv_nsec - before.tv_nsec);
    }
    if (!strcmp(argv[1], "threads")) {
        for (int i = 0; i < 16; i++) pthread_create(&thread, nullptr, work, nullptr), usleep(50000);
        printf("%ld\n", status_field("RssFile:") + status_field("RssShmem:"));
    }
}
