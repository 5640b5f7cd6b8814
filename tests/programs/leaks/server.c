/* A server that leaks nothing. */
// flags: -O0 -Wl,-z,now
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Reserves 1 GiB, touches as many MiB as it is told, and gives all back before it ends. */
int main(int argc, char **argv) {
    size_t reserved = 1ul << 30;
    char *arena = mmap(NULL, reserved, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (arena == MAP_FAILED)
        return 1;
    memset(arena, 1, (size_t)atoi(argv[1]) << 20);
    usleep(300000);
    free(malloc(100));
    return munmap(arena, reserved);
}
