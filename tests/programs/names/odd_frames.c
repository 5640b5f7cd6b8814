// Allocates beneath each kind of frame that plain unwind tables do not cover. It prints the path of its perf map.
// flags: -fno-omit-frame-pointer
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef void Callback(void);
typedef void Caller(Callback *);

// `realigned` keeps the caller's stack pointer on its own stack. `chained` has only a frame pointer, and `opaque` has nothing.
Caller realigned, chained, opaque;
extern const char chained_end[];

#define BEGIN(name) ".text\n.globl " #name "\n.type " #name ", %function\n" #name ":\n"
#define END(name) ".globl " #name "_end\n" #name "_end:\n.size " #name ", . - " #name "\n"

#ifdef __x86_64__
__asm__(BEGIN(realigned) ".cfi_startproc\n mov %rsp, %rax\n push %rbp\n .cfi_def_cfa %rax, 8\n .cfi_offset %rbp, -16\n"
        "sub $128, %rsp\n and $-64, %rsp\n mov %rax, 40(%rsp)\n"
        // The CFA is *(rsp + 40) + 8.
        ".cfi_escape 0x0f, 5, 0x77, 40, 0x06, 0x23, 8\n"
        "mov $1, %ebp\n call *%rdi\n mov 40(%rsp), %rsp\n mov -8(%rsp), %rbp\n ret\n .cfi_endproc\n" END(realigned)
        BEGIN(chained) "push %rbp\n mov %rsp, %rbp\n sub $32, %rsp\n call *%rdi\n leave\n ret\n" END(chained)
        BEGIN(opaque) "push %rbp\n mov $1, %ebp\n push %rbp\n push %rbp\n call *%rdi\n add $16, %rsp\n pop %rbp\n ret\n" END(opaque));
#else
__asm__(BEGIN(realigned) ".cfi_startproc\n stp x29, x30, [sp, -16]!\n .cfi_def_cfa_offset 16\n .cfi_offset 29, -16\n .cfi_offset 30, -8\n"
        "mov x9, sp\n sub x10, sp, 128\n and sp, x10, -64\n str x9, [sp, 40]\n"
        // The CFA is *(sp + 40) + 16.
        ".cfi_escape 0x0f, 5, 0x8f, 40, 0x06, 0x23, 16\n"
        "mov x29, 1\n blr x0\n ldr x9, [sp, 40]\n mov sp, x9\n ldp x29, x30, [sp], 16\n ret\n .cfi_endproc\n" END(realigned)
        BEGIN(chained) "stp x29, x30, [sp, -16]!\n mov x29, sp\n sub sp, sp, 32\n blr x0\n mov sp, x29\n ldp x29, x30, [sp], 16\n ret\n" END(chained)
        BEGIN(opaque) "stp x29, x30, [sp, -16]!\n mov x29, 1\n blr x0\n ldp x29, x30, [sp], 16\n ret\n" END(opaque));
#endif

static void *volatile kept;
static size_t size;

__attribute__((noipa)) static void allocate(void) { kept = malloc(size); }

__attribute__((noipa)) static void through(Caller *caller, size_t marker) {
    size = marker;
    caller(allocate);
    kept = NULL;
}

__attribute__((noipa)) static void descend(int levels) {
    if (levels == 0) kept = malloc(7005);
    else descend(levels - 1);
    kept = NULL;
}

static Caller *generate(void) {
    size_t length = chained_end - (const char *)chained;
    char *code = mmap(NULL, length, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, chained, length);
    __builtin___clear_cache(code, code + length);
    char path[64];
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "w");
    fprintf(map, "%lx %zx script::hot_loop\n", (unsigned long)code, length);
    fclose(map);
    puts(path);
    return (Caller *)code;
}

int main(void) {
    through(realigned, 7001);
    through(chained, 7002);
    through(opaque, 7003);
    through(generate(), 7004);
    descend(100);
}
