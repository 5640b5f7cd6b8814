/* Goes wrong in the way that its argument names. */
#include "common.h"
#include <setjmp.h>
#include <signal.h>

static sigjmp_buf escape;
static void recover(int signal) { siglongjmp(escape, 1); }

__attribute__((noipa)) void write_nowhere(void) { *(volatile int *)kept = 0; kept = 0; }
__attribute__((noipa)) void call_nowhere(void) { ((void (*)(void))kept)(); kept = 0; }
__attribute__((noipa)) void *descend(void *depth) { volatile char frame[200] = {0}; return frame[1] ? NULL : (char *)descend(depth) + frame[0]; }
__attribute__((noipa)) void *idle_worker(void *unused) { puts("ready"), fflush(stdout); CHECK(!sleep(600), "the worker woke"); return NULL; }
__attribute__((noipa)) void hoard(void) { kept = malloc(30 << 20); }

int main(int argc, char **argv)
{
    pthread_t thread;
    kept = malloc(7801), free(kept), kept = NULL;
    if (!strcmp(argv[1], "handled")) {
        CHECK(signal(SIGSEGV, recover) == SIG_DFL, "there was a handler");
        if (!sigsetjmp(escape, 1)) write_nowhere();
        puts("recovered"), fflush(stdout), signal(SIGSEGV, SIG_DFL), write_nowhere();
    }
    if (!strcmp(argv[1], "segv")) write_nowhere();
    if (!strcmp(argv[1], "wild")) call_nowhere();
    if (!strcmp(argv[1], "abort")) abort();
    if (!strcmp(argv[1], "overflow")) descend(NULL);
    if (!strcmp(argv[1], "thread_overflow")) in_thread(descend, NULL);
    hoard();
    pthread_create(&thread, NULL, idle_worker, NULL);
    while (access("go", F_OK)) usleep(1000);
    puts("done");
}
