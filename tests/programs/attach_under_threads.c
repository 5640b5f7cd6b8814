/* Attaches to a function while threads are running its first instructions. Refused or not, they must go on unharmed. */
#include "common.h"
#include <agent.h>
#include <stdatomic.h>

/* It returns its argument plus 4. Threads spend their time in its second instruction, which is within a jump's length. */
long slow_start(long value);
__asm__(".pushsection .text\n.globl slow_start\n.type slow_start, %function\nslow_start:\n.cfi_startproc\n"
#ifdef __x86_64__
        "nop\npause\npause\nlea 4(%rdi), %rax\nret\n"
#else
        "nop\nyield\nadd x0, x0, 4\nret\n"
#endif
        ".cfi_endproc\n.size slow_start, . - slow_start\n.popsection");

static atomic_long calls;

static void *spin(void *unused)
{
    for (long value = 0;; value++, calls++)
        CHECK(slow_start(value) == value + 4, "a wrong result");
}

static int ignore(struct agent_event *event, void *context)
{
    return 0;
}

int main(void)
{
    pthread_t thread;
    for (int index = 0; index < 8; index++)
        pthread_create(&thread, NULL, spin, NULL);
    usleep(100000);
    agent_attach(NULL, (uintptr_t)slow_start, ignore, NULL, NULL, NULL, 0);
    usleep(200000);
    puts("ok");
}
