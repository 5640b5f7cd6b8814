/* Calls functions whose first five bytes are hard to move: a loop target, a short branch, a
 * relative load, a call, a one-byte body. A tool must relocate or refuse them. */
// expect: malloc 756401
#include "common.h"

int loops_back(int n), branches(int n), loads(void), calls_first(void), neighbour(void);
int enters_late(int n);
void one_byte(void);
void *jumps_to_malloc(size_t size);
int stored = 77;

#define FN(name, body) \
    ".globl " #name "\n.type " #name ",%function\n" #name ":\n.cfi_startproc\n" body \
    "\n.cfi_endproc\n.size " #name ",.-" #name "\n"
#ifdef __x86_64__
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
__asm__(".pushsection .text\n .balign 4\n"
        FN(loops_back, "mov w1, w0; mov w0, 0; b .Lsums")
        FN(sums, ".Lsums: add w0, w0, w1; subs w1, w1, 1; b.gt .Lsums; ret")
        FN(branches, "cbz w0, 1f; mov w0, 5; ret; 1: mov w0, 6; ret")
        FN(loads, "ldr x0, 1f; adr x1, 1f; ldr w0, [x1, x0]; ret; 1: .quad stored - 1b")
        FN(calls_first, "hint 25; stp x29, x30, [sp, -16]!; bl loads; ldp x29, x30, [sp], 16; add w0, w0, 1; hint 29; ret")
        FN(one_byte, "ret")
        FN(neighbour, "hint 34; mov w0, 0; .Lshared_tail: add w0, w0, 10; ret")
        FN(enters_late, "add w0, w0, 100; b .Lshared_tail")
        FN(jumps_to_malloc, "b malloc")
        ".popsection");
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
