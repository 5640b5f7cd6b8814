// Calls functions with values of each kind, in the way that its argument names. It prints "ok" if they have all worked.
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifdef __clang__
#define FRAME __attribute__((noinline))
#else
#define FRAME __attribute__((noipa))
#endif
// Keeps a compiler from knowing a value, or from dropping its use.
#define OPAQUE(value) ({ __typeof__(value) volatile copy = (value); copy; })

enum colour { RED, GREEN = -3 };
struct pair { long first, second; };
struct point { double x, y; };
struct large { long words[5]; };

FRAME int take_integers(signed char tiny, unsigned short small, int count, long offset, unsigned mask, bool flag) {
    return OPAQUE(tiny) + OPAQUE(small) + OPAQUE(count) + (OPAQUE(offset) < 0) + (OPAQUE(mask) > 0) + OPAQUE(flag);
}
FRAME double take_floats(float ratio, int times, double extra) { return OPAQUE(ratio) * OPAQUE(times) + OPAQUE(extra); }
FRAME enum colour take_colour(enum colour colour) { return OPAQUE(colour); }
FRAME long take_ten(long a, long b, long c, long d, long e, long f, long g, long h, long i, int j) {
    return a + b + c + d + e + f + g + h + i + j;
}
FRAME long take_structures(struct pair pair, int after_pair, struct point point, double after_point, struct large large, int last) {
    return pair.first + pair.second + after_pair + (long)(point.x + point.y + after_point) + large.words[4] + last;
}
FRAME struct large take_and_give_large(int seed) { return (struct large){{seed, seed, seed, seed, seed}}; }
FRAME const char *take_text(const char *text, int number) { return OPAQUE(number) ? OPAQUE(text) : NULL; }
FRAME void take_nothing(void) { __asm__ volatile(""); }
FRAME long take_last(long number) { return OPAQUE(number) * 2; }
FRAME long take_and_jump(long number) { return take_last(number + 1); }

// An optimiser drops the first parameter and builds in the second, so the third comes in the first register.
static __attribute__((noinline)) long take_fewer(long unused, long constant, long kept) {
    (void)unused;
    return OPAQUE(kept) * constant;
}

static bool numbers(void) {
    struct large large = {{0, 0, 0, 0, 7}};
    take_nothing();
    return take_integers(-2, 65535, -42, -5000000000, 4000000000, true) == 65494 && take_floats(0.1f, 0, -0.25) == -0.25 &&
           take_colour(GREEN) == GREEN && take_ten(1, 2, 3, 4, 5, 6, 7, 8, 900, -10) == 926 &&
           take_structures((struct pair){1, 2}, 30, (struct point){4, 5}, 60.5, large, 80) == 189 &&
           take_and_give_large(9).words[4] == 9 && take_and_jump(20) == 42 && take_fewer(OPAQUE(111), 3, OPAQUE(5)) == 15;
}

static bool strings(void) {
    long page = getpagesize();
    char *letters = mmap(NULL, 3 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(letters, 'x', 2 * page);
    memcpy(letters + page - 3, "across", 7);
    mprotect(letters + 2 * page, page, PROT_NONE);
    const char *all[] = {"hello\0secret", "", "\"</script>\\\033[2J\n\xff", letters + page - 3, letters,
                         letters + 2 * page - 3, NULL, (char *)16};
    errno = 0;
    for (size_t index = 0; index < sizeof all / sizeof *all; index++)
        if (take_text(all[index], index + 1) != all[index]) return false;
    return errno == 0 && !getenv("NO_SUCH_VARIABLE");
}

static void *flicker(void *page) {
    for (;;) {
        mprotect(page, 1, PROT_NONE);
        mprotect(page, 1, PROT_READ);
    }
    return NULL;
}

// Passes a string whose page another thread keeps taking away.
static bool race(void) {
    char *page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pthread_t thread;
    memset(page, 'x', 90);
    pthread_create(&thread, NULL, flicker, page);
    for (int call = 0; call < 100000; call++) take_text(page, 0);
    return true;
}

// Has the kernel kill the process for the two system calls that only the recording of calls makes.
static bool forbid_calls(void) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 3, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clock_gettime, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[0])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, CLOCK_THREAD_CPUTIME_ID, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof code / sizeof *code, code};
    return !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) && !usleep(1000);
}

int main(int argc, char **argv) {
    const char *way = argc > 1 ? argv[1] : "";
    bool works = !strcmp(way, "strings")    ? strings()
                 : !strcmp(way, "race")     ? race()
                 : !strcmp(way, "filtered") ? forbid_calls() && strings()
                                            // The later rounds take the fast path.
                                            : numbers() && numbers() && numbers();
    puts(works ? "ok" : "wrong");
}
