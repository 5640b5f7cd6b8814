// Leaks 1,000 bytes from each function that an argument names. All the heap functions are called from one instruction.
#include <cstdlib>
#include <cstring>
#include <new>
#include <sys/mman.h>

using Allocator = void *(*)(size_t, size_t);

static void *volatile block;

__attribute__((noipa)) static void lose_block(Allocator allocate, size_t first, size_t second) {
    block = allocate(first, second);
    block = nullptr;
}

template <typename Function> static Allocator as_allocator(Function *function) {
    return reinterpret_cast<Allocator>(reinterpret_cast<void *>(function));
}

int main(int argc, char **argv) {
    for (int index = 1; index < argc; index++) {
        const char *name = argv[index];
        Allocator allocate = as_allocator(malloc);
        if (!strcmp(name, "calloc")) allocate = calloc;
        if (!strcmp(name, "new")) allocate = as_allocator<void *(size_t)>(operator new);
        if (!strcmp(name, "new[]")) allocate = as_allocator<void *(size_t)>(operator new[]);
        if (!strcmp(name, "mmap"))
            block = mmap(nullptr, 1000, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        else
            lose_block(allocate, 1000, 1);
    }
}
