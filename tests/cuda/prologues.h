/* Defines a function that starts with instructions which are hard to move, and then goes on to its body. */
#pragma once

#if defined(__x86_64__)
#define COMPARES_DATA(body) "cmpl $0x321cba00, 8f(%rip)\n je " body "\n ud2"
#define BRANCHES_SHORT(body) "xor %eax, %eax\n jz 1f\n ud2\n ud2\n 1: jmp " body
#define BRANCHES_FAR(body) "xor %eax, %eax\n .byte 0x0f, 0x84\n .long " body " - . - 4\n ud2"
#define JUMPS_INDIRECTLY(body) "jmp *9f(%rip)"
/* Defines a function whose first instructions UCX can move. */
#define MAKES_ROOM(body) "sub $256, %rsp\n sub $256, %rsp\n add $512, %rsp\n jmp " body
#else
#define MAKES_ROOM(body) "sub sp, sp, 16\n add sp, sp, 16\n b " body
#define COMPARES_DATA(body) "adrp x9, 8f\n ldr w9, [x9, :lo12:8f]\n tbnz w9, 9, 1f\n udf 0\n 1: b " body
#define BRANCHES_SHORT(body) "tbz xzr, 0, 1f\n udf 0\n 1: b " body
#define BRANCHES_FAR(body) "cbz xzr, " body "\n udf 0"
#define JUMPS_INDIRECTLY(body) "ldr x9, 1f\n adr x16, 1f\n ldr x16, [x16, x9]\n br x16\n .balign 8\n 1: .quad 9f - 1b"
#endif

#define WITH_PROLOGUE(name, prologue, ...) \
    __asm__(".pushsection .text\n .balign 16\n .globl " #name "\n .type " #name ", %function\n" #name ": .cfi_startproc\n" \
            prologue(#name "_body") "\n .cfi_endproc\n .size " #name ", . - " #name "\n .popsection\n" \
            ".pushsection .data\n .balign 8\n 9: .quad " #name "_body\n 8: .long 0x321cba00\n .popsection"); \
    static __attribute__((used)) __typeof__(name) name##_body; \
    static CUresult name##_body(__VA_ARGS__)
