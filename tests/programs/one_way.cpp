// Allocates 60,000 blocks of 500 bytes in the way that its argument names, and frees every other one.
// It has its own `new` and `delete`, which leave the work to libc.
#include "common.h"
#include <string_view>

#define OWN __attribute__((noipa))
static volatile long calls;
OWN void *operator new(size_t size) { return calls = 1, malloc(size); }
OWN void operator delete(void *block) noexcept { calls = 1, free(block); }
OWN void operator delete(void *block, size_t) noexcept { calls = 1, operator delete(block); }
OWN void operator delete[](void *) noexcept { asm volatile("nop; nop; nop; nop; nop"); }

// A compiler that sees a `delete` may keep values in the registers that it leaves alone.
static void check_registers()
{
#if defined(__x86_64__)
    long sum;
    asm volatile("sub $128, %%rsp; mov $1, %%eax; mov $2, %%r11d; call _ZdaPv; add %%r11, %%rax; add $128, %%rsp"
                 : "=a"(sum) : "D"(0L) : "rcx", "rdx", "rsi", "r8", "r9", "r10", "r11", "memory");
    CHECK(sum == 3, "registers have changed");
#endif
}

int main(int argc, char **argv)
{
    std::string_view way = argv[1];
    void *volatile none = nullptr;
    volatile size_t huge = ~0ul / 2 + 2;
    for (int i = 0; i < 60000; i++) {
        kept = way == "malloc"   ? malloc(500)
               : way == "calloc" ? calloc(25, 20)
               : way == "null"   ? realloc(none, 500)
               : way == "grow"   ? realloc(malloc(100), 400)
               : way == "array"  ? reallocarray(none, 25, 20)
                                 : operator new(500);
        if (i % 2)
            way == "new" ? operator delete(kept, 500) : free(kept);
    }
    // Cut to 64 bits, the product would be 2.
    CHECK(!calloc(huge, 2), "no failure");
    check_registers();
}
