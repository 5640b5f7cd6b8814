/* Works on stacks that are not a thread's own. Usage: other_stacks munmap | inline | protect | discard
 *
 * The first three take a coroutine's stack away, while a task that was started from it goes on allocating. The last has a
 * coroutine drop the pages of a buffer that lies right below its small stack. */
#include "common.h"
#include <sys/syscall.h>
#include <ucontext.h>

/* Runs a function on another stack. As in most such switches, its unwind entry leads back to the starter's frames. */
void start_on(char *top, void (*function)(void));
__asm__(".pushsection .text\n.globl start_on\n.type start_on, %function\nstart_on:\n.cfi_startproc\n"
#ifdef __x86_64__
        "push %rbp\n.cfi_def_cfa_offset 16\n.cfi_offset %rbp, -16\nmov %rsp, %rbp\n.cfi_def_cfa_register %rbp\n"
        "mov %rdi, %rsp\ncall *%rsi\nud2\n"
#else
        "stp x29, x30, [sp, -16]!\n.cfi_def_cfa_offset 16\n.cfi_offset x29, -16\n.cfi_offset x30, -8\n"
        "mov x29, sp\n.cfi_def_cfa_register x29\nmov sp, x0\nblr x1\nbrk 0\n"
#endif
        ".cfi_endproc\n.size start_on, . - start_on\n.popsection");

enum { BYTES = 64 << 10 };
static ucontext_t scheduler, coroutine, task;
static char *lower;
static volatile int turns;

static void run_task(void)
{
    for (;;) {
        free(kept = malloc(7001));
        /* Once more, from a place that has not allocated before. */
        if (turns++)
            free(kept = malloc(7002));
        swapcontext(&task, &scheduler);
    }
}

static void run_starter(void)
{
    start_on(lower + BYTES, run_task);
}

static void discard(void)
{
    turns = madvise(lower, BYTES, MADV_DONTNEED);
}

static void run_above_lower(void (*function)(void), size_t stack_bytes)
{
    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){.ss_sp = lower + BYTES, .ss_size = stack_bytes};
    coroutine.uc_link = &scheduler;
    makecontext(&coroutine, function, 0);
    swapcontext(&scheduler, &coroutine);
}

static void unmap_inline(void *address)
{
#ifdef __x86_64__
    long result;
    __asm__ volatile("syscall" : "=a"(result) : "a"(SYS_munmap), "D"(address), "S"((long)BYTES) : "rcx", "r11", "memory");
#else
    __asm__ volatile("mov x0, %0\nmov x1, %1\nmov x8, %2\nsvc 0" :: "r"(address), "i"(BYTES), "i"(SYS_munmap) : "x0", "x1", "x8", "memory");
#endif
}

int main(int argc, char **argv)
{
    lower = map_anonymous(2 * BYTES);
    if (!strcmp(argv[1], "discard")) {
        for (size_t stack_bytes = 1024; stack_bytes <= 16 << 10; stack_bytes *= 2) {
            memset(lower, 0x5a, BYTES);
            run_above_lower(discard, stack_bytes);
            CHECK(!turns, "madvise failed");
            /* With the smallest stacks, the agent's frames reach into the buffer. */
            for (size_t index = 0; index < BYTES; index++)
                CHECK(!lower[index], "byte %zu is left, with a stack of %zu", index, stack_bytes);
        }
    } else {
        run_above_lower(run_starter, BYTES);
        if (!strcmp(argv[1], "munmap"))
            munmap(lower + BYTES, BYTES);
        else if (!strcmp(argv[1], "inline"))
            unmap_inline(lower + BYTES);
        else
            mprotect(lower + BYTES, BYTES, PROT_NONE);
        swapcontext(&scheduler, &task);
    }
    puts("ok");
}
