/* A handler on a small alternate stack makes a thread's first allocation, and then enough to fill any
 * buffer. A tool must do its deep work elsewhere, and leave the signal mask as it was. */
// flags: -Wl,-z,now
// expect: malloc 745001
#include "common.h"
#include <signal.h>
#include <sys/auxv.h>

#ifndef AT_MINSIGSTKSZ
#define AT_MINSIGSTKSZ 51
#endif

static void handle(int signal)
{
    sigset_t mask;
    churn(50000);
    kept = malloc(745001);
    sigprocmask(SIG_BLOCK, NULL, &mask);
    CHECK(sigismember(&mask, signal) && !sigismember(&mask, SIGTERM), "the signal mask changed");
}

static void *run(void *unused)
{
    size_t size = getauxval(AT_MINSIGSTKSZ) + 4096;
    char *memory = map_anonymous(4096 + size);
    mprotect(memory, 4096, PROT_NONE);
    CHECK(!sigaltstack(&(stack_t){.ss_sp = memory + 4096, .ss_size = size}, NULL), "no alternate stack");
    raise(SIGUSR1);
    return unused;
}

int main(void)
{
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handle, .sa_flags = SA_ONSTACK}, NULL);
    in_thread(run, NULL);
    puts("ok");
    return 0;
}
