// `naps` waits in many short calls, and `spins` computes. It prints the nanoseconds of CPU time that each has had.
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define FRAME __attribute__((noipa))

static long cpu_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

FRAME int nap(int number) { return usleep(500) + number; }

FRAME long naps(void) {
    long start = cpu_ns();
    for (int number = 0; number < 400; number++) nap(number);
    return cpu_ns() - start;
}

FRAME long spins(void) {
    long start = cpu_ns();
    while (cpu_ns() - start < 200000000) {}
    return cpu_ns() - start;
}

int main(void) {
    long napping = naps();
    printf("%ld %ld\n", napping, spins());
}
