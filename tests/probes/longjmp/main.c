/* Leaves nested calls thousands of times with longjmp from a qsort callback and siglongjmp from a
 * handler. A tool must cope with calls that never return, and go on recording afterwards. */
// expect: malloc 731523
#include "common.h"
#include <setjmp.h>
#include <signal.h>

static jmp_buf plain;
static sigjmp_buf masked;
static volatile int landed, round_no;

static int compare(const void *a, const void *b)
{
    (void)a, (void)b;
    churn(1);
    longjmp(plain, 7);
}

static void handler(int sig) { siglongjmp(masked, sig); }

__attribute__((noinline)) static int descend(int depth, int by_signal)
{
    volatile int here = depth;
    int v[2] = { 2, 1 };
    if (depth)
        descend(depth - 1, by_signal);
    else if (by_signal)
        raise(SIGUSR1);
    else
        qsort(v, 2, sizeof *v, compare);
    return here;
}

int main(void)
{
    signal(SIGUSR1, handler);
    for (round_no = 0; round_no < 3000; round_no++) {
        if (setjmp(plain) == 0)
            descend(round_no % 9, 0);
        else
            landed++;
        if (sigsetjmp(masked, 1) == 0)
            descend(round_no % 7, 1);
        else
            landed++;
    }
    CHECK(landed == 6000, "%d of 6000 jumps landed", landed);
    kept = malloc(731523);
    puts("ok");
    return 0;
}
