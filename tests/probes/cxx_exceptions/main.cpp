/* Throws from a library, through qsort and a rethrow, and counts destructors on the way. A tool
 * must leave the stack unwindable, and see an allocation made while it unwinds. */
// flags: -lthrower
// expect: malloc 729746
#include "common.h"

void raise_from_library(int value);

static int alive, guards_run;

struct Fault {
    int value;
    explicit Fault(int v) : value(v) { alive++; }
    Fault(const Fault &o) : value(o.value) { alive++; }
    ~Fault() { alive--; }
};

struct Guard {
    ~Guard()
    {
        if (++guards_run == 399)
            kept = malloc(729746);
    }
};

static int compare(const void *a, const void *)
{
    Guard g;
    try {
        raise_from_library(*static_cast<const int *>(a));
    } catch (int value) {
        throw Fault(value);
    }
    return 0;
}

__attribute__((noinline)) static void middle(int value)
{
    Guard g;
    int v[2] = { value, value };
    try {
        qsort(v, 2, sizeof *v, compare);
    } catch (...) {
        churn(2);
        throw;
    }
}

int main()
{
    int caught = 0;
    for (int i = 0; i < 200; i++) {
        try {
            middle(i);
        } catch (const Fault &f) {
            caught += f.value == i;
        }
    }
    CHECK(caught == 200, "caught %d of 200", caught);
    CHECK(guards_run == 400 && alive == 0, "%d guards ran, %d exceptions left", guards_run, alive);
    puts("ok");
    return 0;
}
