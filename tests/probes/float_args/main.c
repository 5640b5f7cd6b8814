/* Calls library functions that take and return doubles, long doubles, pairs, variadic lists and
 * 256-bit vectors, often enough to fill any buffer. A tool must preserve all those registers. */
// flags: -lnumbers
// expect: malloc 747516
#include "common.h"

struct pair { double a, b; };
double eight(double, double, double, double, double, double, double, double);
long double extended(long double);
struct pair swapped(struct pair);
double summed(int count, ...);

#ifdef __x86_64__
typedef double wide __attribute__((vector_size(32)));
__attribute__((target("avx"))) wide doubled(wide);

__attribute__((target("avx"))) static void check_wide(int i)
{
    wide w = doubled((wide){ 1, 2, 3, i });
    CHECK(w[0] == 2 && w[1] == 4 && w[2] == 6 && w[3] == 2.0 * i, "vector changed in round %d", i);
}
#endif

int main(void)
{
    for (int i = 0; i < 20000; i++) {
        CHECK(eight(i, 1, 2, 3, 4, 5, 6, 7) == i + 140.0, "doubles changed in round %d", i);
        CHECK(extended(i + 0x1p-40L) == 2 * i + 0x1p-39L, "long double changed in round %d", i);
        struct pair p = swapped((struct pair){ i, 0.5 });
        CHECK(p.a == 0.5 && p.b == i, "pair changed in round %d", i);
        CHECK(summed(3, 0.25, 0.5, (double)i) == i + 0.75, "variadic list changed in round %d", i);
#ifdef __x86_64__
        if (__builtin_cpu_supports("avx"))
            check_wide(i);
#endif
    }
    puts("ok");
    return 0;
}
