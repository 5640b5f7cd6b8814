// Leaves traced functions in every way but by returning. The argument picks one.
#include "common.h"
#include <csetjmp>
#include <csignal>
#include <cstdarg>
#include <execinfo.h>

#include <stdexcept>
#include <string>
#include <sys/time.h>
#include <ucontext.h>

#define TRACED extern "C" __attribute__((noipa))
static volatile int sink, destroyed;

struct Guard {
    ~Guard() { destroyed = destroyed + 1; }
};

TRACED void after() { sink = 1; }

TRACED void thrower(int depth)
{
    Guard guard;
    if (depth == 0)
        throw std::runtime_error("thrown");
    thrower(depth - 1);
}

TRACED void exceptions()
{
    for (int i = 0; i < 10; i++) {
        try {
            thrower(4);
        } catch (const std::exception &) {
            after();
        }
    }
    CHECK(destroyed == 50, "%d destructors ran", destroyed);
}

static jmp_buf back;

TRACED void jumper(int depth)
{
    volatile char large[10000];
    large[0] = 1;
    if (depth == 0)
        longjmp(back, 1);
    if (depth > 0)
        jumper(depth - 1);
    sink = large[0];
}

TRACED void jumps()
{
    for (volatile int i = 0; i < 10; i = i + 1) {
        if (!setjmp(back))
            jumper(4);
        after();
    }
}

static pthread_barrier_t started;

TRACED void sleeper()
{
    Guard guard;
    pthread_barrier_wait(&started);
    for (;;)
        pause();
}

TRACED void *cancelled(void *)
{
    Guard guard;
    sleeper();
    return nullptr;
}

TRACED void cancellation()
{
    pthread_t thread;
    void *result;
    pthread_barrier_init(&started, nullptr, 2);
    pthread_create(&thread, nullptr, cancelled, nullptr);
    pthread_barrier_wait(&started);
    pthread_cancel(thread);
    pthread_join(thread, &result);
    CHECK(result == PTHREAD_CANCELED && destroyed == 2, "%d destructors ran", destroyed);
}

TRACED long odd(long n);
TRACED long even(long n) { return n ? odd(n - 1) : 1; }
TRACED long odd(long n) { return n ? even(n - 1) : 0; }
TRACED void *next_symbol(const char *name) { return dlsym(RTLD_NEXT, name); }

// As real calls, these would overflow the stack.
TRACED void tail_calls()
{
    CHECK(even(2000000) == 1, "wrong parity");
    CHECK(next_symbol("getpid"), "dlsym does not know its caller");
}

TRACED long descend(long n)
{
    long below = n ? descend(n - 1) : (long)(kept = malloc(7001), 0);
    sink = 0;
    return below + 1;
}

TRACED void recursion() { CHECK(descend(20000) == 20001, "wrong depth"); }

static volatile sig_atomic_t ticks;

TRACED void tick() { ticks = ticks + 1; }
TRACED void on_timer(int) { tick(), sink = 0; }
TRACED long work(long x) { return x * 3 + 1; }

TRACED void signals()
{
    static char stack[1 << 16];
    stack_t alternate = {stack, 0, sizeof stack};
    sigaltstack(&alternate, nullptr);
    long calls = 0;
    for (int flags : {0, (int)SA_ONSTACK}) {
        struct sigaction action = {};
        action.sa_handler = on_timer, action.sa_flags = flags;
        sigaction(SIGALRM, &action, nullptr);
        itimerval often = {{0, 200}, {0, 200}}, never = {};
        setitimer(ITIMER_REAL, &often, nullptr);
        for (int goal = ticks + 200; ticks < goal; calls++)
            CHECK(work(calls) == calls * 3 + 1, "a register was lost");
        setitimer(ITIMER_REAL, &never, nullptr);
    }
    printf("%ld %d\n", calls, ticks);
}

static ucontext_t coroutine, *resumer;

TRACED void yield_now() { swapcontext(&coroutine, resumer), sink = 0; }
TRACED void generate()
{
    for (int i = 0; i < 9; i++)
        yield_now();
    sink = 0;
}
TRACED void coroutine_main() { generate(), setcontext(resumer); }

TRACED void *resume(void *)
{
    ucontext_t here;
    resumer = &here;
    swapcontext(&here, &coroutine);
    after();
    return nullptr;
}

TRACED void coroutines()
{
    getcontext(&coroutine);
    coroutine.uc_stack = {map_anonymous(1 << 18), 0, 1 << 18};
    makecontext(&coroutine, coroutine_main, 0);
    for (int i = 0; i < 5; i++) {
        resume(nullptr);
        in_thread(resume, nullptr);
    }
}

struct Wide {
    long words[5];
};

TRACED long many(long a, long b, long c, long d, long e, long f, long g, Wide h) { return a + b + c + d + e + f + g + h.words[4]; }
TRACED long double extended(long double x) { return x * 2; }
TRACED __int128 pair(long x) { return (__int128)x << 64 | 5; }
#ifdef __x86_64__
#include <immintrin.h>
#define HAS_WIDE __builtin_cpu_supports("avx")
TRACED __attribute__((target("avx"))) __m256d twice(__m256d x) { return x + x; }
TRACED __attribute__((target("avx"))) double wide() { return twice(_mm256_set1_pd(1.5))[3]; }
#else
#include <sys/auxv.h>
#define HAS_WIDE (getauxval(AT_HWCAP) & HWCAP_SVE)
#pragma GCC push_options
#pragma GCC target("+sve")
#include <arm_sve.h>
TRACED svfloat64_t twice(svbool_t lanes, svfloat64_t x) { return svadd_z(lanes, x, x); }
TRACED double wide() { return svminv(svptrue_b64(), twice(svptrue_b64(), svdup_f64(1.5))); }
#pragma GCC pop_options
#endif

TRACED double sum(int count, ...)
{
    va_list list;
    double total = 0;
    va_start(list, count);
    while (count--)
        total += va_arg(list, double);
    va_end(list);
    return total;
}

TRACED int frames()
{
    void *addresses[64];
    return backtrace(addresses, 64);
}

TRACED void signatures()
{
    // A call from a site that the agent has seen before takes the fast path.
    for (volatile int round = 0; round < 3; round = round + 1) {
        errno = 77;
        CHECK(many(1, 2, 3, 4, 5, 6, 7, {{0, 0, 0, 0, 8}}) == 36 && extended(2.5L) == 5 && pair(3) >> 64 == 3, "integers");
        CHECK(sum(10, 1., 2., 3., 4., 5., 6., 7., 8., 9., 10.) == 55 && errno == 77, "doubles");
        CHECK(!HAS_WIDE || wide() == 3, "vectors");
    }
    CHECK(frames() >= 4, "backtrace stops short");
}

TRACED void crash() { kept = malloc(7002), raise(SIGKILL), sink = 0; }
TRACED void death()
{
    pthread_t thread;
    pthread_barrier_init(&started, nullptr, 2);
    pthread_create(&thread, nullptr, cancelled, nullptr);
    pthread_barrier_wait(&started);
    crash(), sink = 0;
}

int main(int, char **argv)
{
#define WAY(name) if (!strcmp(argv[1], #name)) name();
    WAY(exceptions) WAY(jumps) WAY(cancellation) WAY(tail_calls) WAY(recursion)
    WAY(signals) WAY(coroutines) WAY(signatures) WAY(death)
    puts("ok");
}
