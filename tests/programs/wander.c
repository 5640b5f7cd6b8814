/* Threads wander up and down through calls, and print for each block its size and the functions that it is under.
 * Two of them take the same way. Usage: wander DEEPEST */
#include "common.h"
#include <alloca.h>

enum { THREADS = 3, BLOCKS = 700, FIRST_SIZE = 70000 };

typedef struct {
    unsigned random;
    int size, last_size, depth, goal;
    char path[4000];
} Walk;

static int deepest;
static void a(Walk *), b(Walk *), c(Walk *), d(Walk *);

static int below(Walk *walk, int limit) { return rand_r(&walk->random) % limit; }

static inline __attribute__((always_inline)) void wander(Walk *walk, char name)
{
    static void (*const next[])(Walk *) = {a, b, c, d};
    walk->path[walk->depth++] = name;
    while (walk->size < walk->last_size && walk->depth <= walk->goal) {
        if (walk->depth < walk->goal) {
            next[below(walk, 4)](walk);
            continue;
        }
        printf("%d %.*s\n", walk->size, walk->depth, walk->path);
        kept = malloc(walk->size++);
        int goal = below(walk, 20) ? walk->goal + below(walk, 9) - 4 : below(walk, deepest);
        walk->goal = goal < 1 ? 1 : goal > deepest ? deepest : goal;
    }
    walk->depth--;
}

/* The first two have equal frames, so that one can take the other's place unnoticed by inner frames. */
__attribute__((noipa)) static void a(Walk *walk) { wander(walk, 'a'); }
__attribute__((noipa)) static void b(Walk *walk) { wander(walk, 'b'); }

__attribute__((noipa)) static void c(Walk *walk)
{
    __asm__ volatile("" : : "r"(alloca(16 * (1 + below(walk, 3)))));
    wander(walk, 'c');
}

__attribute__((noipa)) static void d(Walk *walk)
{
    char room[96];
    __asm__ volatile("" : : "r"(room));
    wander(walk, 'd');
}

static void *start(void *number)
{
    int first = FIRST_SIZE + BLOCKS * (long)number;
    Walk walk = {.random = 1 + (long)number / 2, .size = first, .last_size = first + BLOCKS, .goal = 1};
    a(&walk);
    return NULL;
}

int main(int argc, char **argv)
{
    CHECK(argc == 2, "usage: wander DEEPEST");
    deepest = atoi(argv[1]);
    pthread_t threads[THREADS];
    for (long i = 0; i < THREADS; i++)
        CHECK(!pthread_create(&threads[i], NULL, start, (void *)i), "no thread");
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    return 0;
}
