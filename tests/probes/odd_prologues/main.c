/* Calls functions whose first five bytes are hard to move: a loop target, a short branch, a
 * relative load, a call, a one-byte body. A tool must relocate or refuse them (x86-64; plain C
 * elsewhere). */
// expect: malloc 756401
#include "common.h"

int loops_back(int n), branches(int n), loads(void), calls_first(void), neighbour(void);
int enters_late(int n);
void one_byte(void);
void *jumps_to_malloc(size_t size);
int stored = 77;

#ifdef __x86_64__
#define FN(name, body) \
    ".globl " #name "\n.type " #name ",@function\n" #name ":\n.cfi_startproc\n" body \
    "\n.cfi_endproc\n.size " #name ",.-" #name "\n"
__asm__(".pushsection .text\n"
        FN(loops_back, "xor %eax,%eax; 1: add %edi,%eax; dec %edi; jg 1b; ret")
        FN(branches, "test %edi,%edi; je 1f; mov $5,%eax; ret; 1: mov $6,%eax; ret")
        FN(loads, "mov stored(%rip),%eax; ret")
        FN(calls_first, "call loads; inc %eax; ret")
        FN(one_byte, "ret")
        FN(neighbour, "xor %eax,%eax; .Lshared_tail: add $9,%eax; add $1,%eax; ret")
        FN(enters_late, "mov %edi,%eax; add $100,%eax; jmp .Lshared_tail")
        FN(jumps_to_malloc, "jmp malloc@PLT")
        ".popsection");
#else
int loops_back(int n) { return n * (n + 1) / 2; }
int branches(int n) { return n ? 5 : 6; }
int loads(void) { return stored; }
int calls_first(void) { return loads() + 1; }
void one_byte(void) {}
int neighbour(void) { return 10; }
int enters_late(int n) { return n + 110; }
void *jumps_to_malloc(size_t size) { return malloc(size); }
#endif

int main(void)
{
    CHECK(loops_back(10) == 55, "the loop into the first bytes went wrong");
    CHECK(branches(1) == 5 && branches(0) == 6, "the early branch went wrong");
    CHECK(loads() == 77, "the relative load went wrong");
    CHECK(calls_first() == 78, "the leading call went wrong");
    one_byte();
    CHECK(neighbour() == 10, "the function after the one-byte one went wrong");
    CHECK(enters_late(1) == 111, "the jump into another function's first bytes went wrong");
    kept = jumps_to_malloc(756401);
    CHECK(kept, "the tail jump went wrong");
    puts("ok");
    return 0;
}
