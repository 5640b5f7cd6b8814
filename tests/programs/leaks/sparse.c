/* Has pointers beside a guard page, in a file that was cut short, and deep in a mapping of the size that it is given. It loses one block. */
// flags: -O0 -Wl,-z,now
#include "scrub.h"
#include <err.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

static char *guarded;

static void fill(char *slot, size_t size) { *(void **)slot = calloc(1, size); }

static char *map(size_t size, int flags, int file) {
    char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | flags, file, 0);
    if (start == MAP_FAILED) err(1, "mmap");
    return start;
}

static void guard_a_block(size_t page) {
    guarded = memset(aligned_alloc(page, 3 * page), 0, 3 * page);
    fill(guarded + page - 8, 10000);
    fill(guarded + 2 * page, 20000);
    if (mprotect(guarded + page, page, PROT_NONE)) err(1, "mprotect");
}

static void cut_a_file(size_t page) {
    int file = open("table", O_RDWR | O_CREAT | O_TRUNC, 0600);
    if (ftruncate(file, 64 * page)) err(1, "ftruncate");
    fill(map(64 * page, 0, file) + 64, 40000);
    if (ftruncate(file, page)) err(1, "ftruncate");
}

static void reserve(size_t size) { fill(map(size, MAP_ANONYMOUS | MAP_NORESERVE, -1) + size / 8 * 7, 80000); }

static void lose(void) { memset(malloc(7008), 0, 7008); }

int main(int argc, char **argv) {
    guard_a_block(getpagesize());
    cut_a_file(getpagesize());
    reserve(atol(argv[1]));
    lose();
    scrub();
}
