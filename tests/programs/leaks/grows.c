/* Fills a cache once, has a buffer that rises and falls, and leaks unless it is given an argument. It frees everything at the end. */
// flags: -O0 -Wl,-z,now
#include <stdlib.h>
#include <time.h>

enum { TICKS = 400, TICK_NS = 5000000, KIB = 1024 };

struct node {
    struct node *next;
};

static struct node *cache, *batch, *history;

static void push(struct node **list, struct node *node) {
    node->next = *list;
    *list = node;
}

static void clear(struct node **list) {
    while (*list) {
        struct node *node = *list;
        *list = node->next;
        free(node);
    }
}

static void warm_cache(void) { push(&cache, malloc(600 * KIB)); }
static void queue_output(void) { push(&batch, malloc(64 * KIB)); }
static void log_request(void) { push(&history, malloc(40 * KIB)); }

/* Deadlines are absolute, so that a busy machine does not change the shape of the run. */
static void await_tick(struct timespec *due) {
    due->tv_nsec += TICK_NS;
    due->tv_sec += due->tv_nsec / 1000000000;
    due->tv_nsec %= 1000000000;
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, due, NULL)) {}
}

int main(int argc, char **argv) {
    int mended = argc > 1;
    struct timespec due;
    clock_gettime(CLOCK_MONOTONIC, &due);
    for (int tick = 0; tick < TICKS; tick++) {
        if (tick < 40)
            warm_cache();
        if (tick % 20 == 0)
            clear(&batch);
        queue_output();
        if (mended)
            clear(&history);
        log_request();
        await_tick(&due);
    }
    clear(&cache);
    clear(&batch);
    clear(&history);
}
