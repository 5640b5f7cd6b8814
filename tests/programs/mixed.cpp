// Threads pass blocks of many sizes to each other, through every kind of call. Its argument is the number of rounds.
#include "common.h"
#include <atomic>
#include <random>
#include <thread>

// The two threads swap shelves in step, so what is left at the end does not depend on which is quicker.
static std::atomic<void *> shelves[2][10000];
static pthread_barrier_t swap;

static void work(int seed, long rounds)
{
    std::minstd_rand random(seed);
    for (long i = 0; i < rounds; i++) {
        if (i % 1000 == 0)
            pthread_barrier_wait(&swap);
        size_t size = 1 + random() % (i % 64 ? 2000 : 200000);
        void *volatile none = nullptr;
        void *block = i % 3 == 0 ? malloc(size) : i % 3 == 1 ? calloc(size, 1) : realloc(realloc(none, size / 2 + 1), size);
        free(shelves[(seed + i / 1000) % 2][random() % 10000].exchange(block));
        char *volatile text = new char[100];
        delete[] text;
    }
}

int main(int argc, char **argv)
{
    pthread_barrier_init(&swap, nullptr, 2);
    std::thread other(work, 1, atol(argv[1]));
    work(2, atol(argv[1]));
    other.join();
}
