// Threads pass blocks of many sizes to each other, through every kind of call. Its argument is the number of rounds.
#include "common.h"
#include <atomic>
#include <random>
#include <thread>

static std::atomic<void *> shelf[20000];

static void work(int seed, long rounds)
{
    std::minstd_rand random(seed);
    for (long i = 0; i < rounds; i++) {
        size_t size = 1 + random() % (i % 64 ? 2000 : 200000);
        void *volatile none = nullptr;
        void *block = i % 3 == 0 ? malloc(size) : i % 3 == 1 ? calloc(size, 1) : realloc(realloc(none, size / 2 + 1), size);
        free(shelf[random() % 20000].exchange(block));
        char *volatile text = new char[100];
        delete[] text;
    }
}

int main(int argc, char **argv)
{
    std::thread other(work, 1, atol(argv[1]));
    work(2, atol(argv[1]));
    other.join();
}
