/* Adds whole numbers in most of the vector registers, and makes no system call until SIGUSR1 asks for an answer. */
// flags: -frounding-math -lm
#include "serving.h"

#include <errno.h>
#include <fenv.h>
#include <signal.h>

#if defined __aarch64__
enum { LANES = 2, VECTORS = 28 };
#define IN_REGISTER "+w"
#elif defined __AVX512F__
enum { LANES = 8, VECTORS = 28 };
#define IN_REGISTER "+v"
#elif defined __AVX__
enum { LANES = 4, VECTORS = 13 };
#define IN_REGISTER "+x"
#else
enum { LANES = 2, VECTORS = 13 };
#define IN_REGISTER "+x"
#endif
enum { STEPS = 200000 };

typedef double vector __attribute__((vector_size(LANES * sizeof(double))));

static vector totals[VECTORS];
static volatile sig_atomic_t is_asked;

/* It calls nothing, so on x86-64 `marks` lies below the stack pointer. */
OWN_FRAME int add_up(void)
{
    volatile long marks[4] = {11, 22, 33, 44};
    vector sums[VECTORS];
#pragma GCC unroll 32
    for (int i = 0; i < VECTORS; i++)
        sums[i] = totals[i];
    for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 32
        for (int i = 0; i < VECTORS; i++) {
            sums[i] += 1;
            __asm__ volatile("" : IN_REGISTER(sums[i]));
        }
    }
#pragma GCC unroll 32
    for (int i = 0; i < VECTORS; i++)
        totals[i] = sums[i];
    return marks[0] == 11 && marks[1] == 22 && marks[2] == 33 && marks[3] == 44;
}

static void note(int signal) { is_asked = 1; }

int main(void)
{
    signal(SIGUSR1, note);
    fesetround(FE_UPWARD);
    ready();
    for (volatile double tiny = 1e-30;;) {
        for (int i = 0; i < VECTORS * LANES; i++)
            totals[i / LANES][i % LANES] = i;
        errno = EDOM;
        CHECK(add_up(), "the stack has changed");
        CHECK(errno == EDOM, "errno has changed");
        for (int i = 0; i < VECTORS * LANES; i++)
            CHECK(totals[i / LANES][i % LANES] == i + STEPS, "a vector register has changed");
        CHECK(1 + tiny > 1 && fegetround() == FE_UPWARD, "the rounding mode has changed");
        if (is_asked)
            is_asked = 0, kept = malloc(7003), say("ok");
    }
}
