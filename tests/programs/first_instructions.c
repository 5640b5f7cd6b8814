/* Functions that begin with each kind of instruction that depends on its address, and so changes when a patch
 * moves it. Each is called with 0 and with 1, and returns 7 plus that. The program prints their names. */
#include "common.h"

#define BEGIN(name) ".text\n.balign 16\n.globl " #name "\n.type " #name ", %function\n" #name ":\n.cfi_startproc\n"
#define END(name) "\n.cfi_endproc\n.size " #name ", . - " #name "\n"

#if defined(__x86_64__)
#define FUNCTIONS(X)                                                                                \
    X(first_load, "mov seven(%rip), %rax; add %rdi, %rax; ret")                                      \
    X(first_address, "lea seven(%rip), %rax; mov (%rax), %rax; add %rdi, %rax; ret")                 \
    X(first_with_immediate, "imul $1, seven(%rip), %rax; add %rdi, %rax; ret")                       \
    X(first_vector, "movq seven(%rip), %xmm0; movq %xmm0, %rax; add %rdi, %rax; ret")                \
    X(first_short_branch, "test %edi, %edi; jnz 1f; mov $7, %eax; ret; 1: mov $8, %eax; ret")        \
    X(first_near_branch, "test %edi, %edi; {disp32} jnz 1f; mov $7, %eax; ret; 1: mov $8, %eax; ret") \
    X(first_jump, "{disp32} jmp 1f; ud2; 1: lea 7(%rdi), %rax; ret")
#elif defined(__aarch64__)
#define EITHER "; mov x0, 7; ret; 1: mov x0, 8; ret"
#define FUNCTIONS(X)                                                                                 \
    X(first_adr, "adr x1, seven; ldr x1, [x1]; add x0, x0, x1; ret")                                 \
    X(first_adrp, "adrp x1, seven; ldr x1, [x1, :lo12:seven]; add x0, x0, x1; ret")                  \
    X(first_ldr_x, "ldr x1, seven; add x0, x0, x1; ret")                                             \
    X(first_ldr_w, "ldr w1, seven; add x0, x0, x1; ret")                                             \
    X(first_ldrsw, "ldrsw x1, minus_seven; sub x0, x0, x1; ret")                                     \
    X(first_ldr_s, "ldr s0, seven; fmov w1, s0; add x0, x0, x1; ret")                                \
    X(first_ldr_d, "ldr d0, seven; fmov x1, d0; add x0, x0, x1; ret")                                \
    X(first_ldr_q, "ldr q0, seven; mov x1, v0.d[1]; sub x0, x0, x1; ret")                            \
    X(first_prfm, "prfm pldl1keep, seven; add x0, x0, 7; ret")                                       \
    X(first_b, "b 1f; udf 0; 1: add x0, x0, 7; ret")                                                 \
    X(first_b_cond, "b.al 1f; udf 0; 1: add x0, x0, 7; ret")                                         \
    X(first_cbnz, "cbnz x0, 1f" EITHER)                                                              \
    X(first_cbz, "cbz w0, 2f; b 1f; 2: nop" EITHER)                                                  \
    X(first_tbnz, "tbnz x0, 0, 1f" EITHER)                                                           \
    X(first_tbz, "tbz w0, 0, 2f; b 1f; 2: nop" EITHER)                                               \
    X(first_after_bti, "hint 34; cbnz x0, 1f" EITHER)                                                \
    X(first_after_paciasp, "hint 25; .cfi_negate_ra_state; ldr x1, seven; add x0, x0, x1; hint 29; ret")
#endif

__asm__(".text\n.balign 16\nseven: .quad 7\nminus_seven: .quad -7\n");
#define DEFINE(name, code) \
    long name(long);       \
    __asm__(BEGIN(name) code END(name));
FUNCTIONS(DEFINE)

int main(void)
{
#define CALL(name, code) \
    CHECK(name(0) == 7 && name(1) == 8, #name " has changed"); \
    puts(#name);
    FUNCTIONS(CALL)
}
