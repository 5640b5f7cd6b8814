/* A timer's handler maps and unmaps memory while the interrupted code is itself in mmap or malloc.
 * A tool must be re-entrant here: no lock against itself, no torn record, no dropped event. */
// expect: mmap 2691072
#include "common.h"
#include <errno.h>
#include <signal.h>
#include <sys/time.h>

enum { SIGNALS = 1500 };
static volatile sig_atomic_t seen, failed, in_mmap, marked;

static void map_once(size_t length)
{
    char *p = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (p == MAP_FAILED || munmap(p, length))
        failed = 1;
}

static void arm(void)
{
    struct itimerval once = { .it_value = { 0, 100 } };
    setitimer(ITIMER_REAL, &once, NULL);
}

static void tick(int sig)
{
    int saved = errno;
    (void)sig;
    seen++;
    if (!marked && seen > 100 && (in_mmap || seen == SIGNALS)) {
        marked = 1;
        map_once(2691072);
    } else {
        map_once(12288);
    }
    if (seen < SIGNALS)
        arm();
    errno = saved;
}

int main(void)
{
    struct sigaction sa = { .sa_handler = tick, .sa_flags = SA_RESTART };
    sigaction(SIGALRM, &sa, NULL);
    arm();
    while (seen < SIGNALS) {
        churn(10);
        in_mmap = 1;
        map_once(8192);
        in_mmap = 0;
    }
    CHECK(!failed && marked, "a mapping call failed");
    puts("ok");
    return 0;
}
