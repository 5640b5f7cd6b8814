#include "common.h"
#include <stdarg.h>

struct pair { double a, b; };

double eight(double a, double b, double c, double d, double e, double f, double g, double h)
{
    if (a == 12345)
        kept = malloc(747516);
    return a + b + 2 * c + 3 * d + 4 * e + 5 * f + 6 * g + 7 * h;
}

long double extended(long double x) { return x + x; }
struct pair swapped(struct pair p) { return (struct pair){ p.b, p.a }; }

double summed(int count, ...)
{
    va_list list;
    double total = 0;
    va_start(list, count);
    while (count--)
        total += va_arg(list, double);
    va_end(list);
    return total;
}

#ifdef __x86_64__
typedef double wide __attribute__((vector_size(32)));
__attribute__((target("avx"))) wide doubled(wide w) { return w + w; }
#endif
