/* Waits for each command on a stack of 2 KiB, with other data right below, until the command is `leave`. */
// flags: -Wl,-z,now
#include "serving.h"

#include <ucontext.h>

static struct {
    unsigned char neighbour[256 << 10];
    _Alignas(16) char stack[2048];
} memory;
static ucontext_t scheduler, listener;
static const char *volatile command;

static void listen_for_ever(void)
{
    for (;; swapcontext(&listener, &scheduler))
        command = hear();
}

int main(void)
{
    memset(memory.neighbour, 0xa5, sizeof memory.neighbour);
    getcontext(&listener);
    listener.uc_stack = (stack_t){.ss_sp = memory.stack, .ss_size = sizeof memory.stack};
    makecontext(&listener, listen_for_ever, 0);
    ready();
    for (volatile int has_left = 0;; say("ok")) {
        if (has_left)
            command = hear();
        else
            swapcontext(&scheduler, &listener);
        for (size_t i = 0; i < sizeof memory.neighbour; i++)
            CHECK(memory.neighbour[i] == 0xa5, "the data below the coroutine's stack was overwritten");
        if (!command)
            return 0;
        has_left |= !strcmp(command, "leave");
    }
}
