// Recursion, a function with several callers, and values of each kind, for a comparison with another tracer.
#define FRAME __attribute__((noipa))

FRAME long app_leaf(int number, long offset) { return number + offset; }
FRAME double app_scale(double ratio, int times) { return ratio * times; }
FRAME const char *app_label(const char *text, unsigned skip) { return text + skip; }
FRAME long app_seven(long a, long b, long c, long d, long e, long f, long g) { return a + b + c + d + e + f + app_leaf(0, g); }
FRAME long app_fibonacci(int n) { return n < 2 ? app_leaf(n, 0) : app_fibonacci(n - 1) + app_fibonacci(n - 2); }

FRAME int app_run(int round) {
    long sum = app_fibonacci(round) + app_leaf(-round, -70000) + app_seven(1, 2, 3, 4, 5, 6, round);
    return sum + (long)app_scale(0.25 * round, 3) + *app_label("hello world", round);
}

int main(void) {
    for (int round = 0; round < 9; round++) app_run(round);
}
