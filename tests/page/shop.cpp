// For a second, a worker thread leaks, the main thread comes and goes, and a child keeps a little. Then one block is lost.
// An argument makes the leak larger, and "crash" also crashes.
#include "leaks/scrub.h"
#include <cstring>
#include <map>
#include <pthread.h>
#include <string>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vector>

static void *history[200];
static void *volatile passing;
static size_t entry_bytes = 10000;

namespace shop {
template <class Index> struct Ledger {
    static void remember(int tick, const Index *) { history[tick] = malloc(entry_bytes); }
};
}

static void *make_buffer(size_t size) { return malloc(size); }

static void *work(void *)
{
    pthread_setname_np(pthread_self(), "worker");
    for (int tick = 0; tick < 200; tick++, usleep(5000))
        shop::Ledger<std::map<std::string, std::vector<std::string>>>::remember(tick, nullptr);
    return nullptr;
}

extern "C" void serve(void)
{
    void *head = make_buffer(1000);
    void *body = make_buffer(3000);
    usleep(4000);
    free(head), free(body);
}

static void lose(void) { memset(malloc(7008), 0, 7008); }

int main(int argc, char **argv)
{
    entry_bytes *= argc;
    if (fork() == 0) {
        for (int tick = 0; tick < 50; tick++, usleep(5000))
            history[tick] = malloc(77);
        execlp("true", "true", nullptr);
    }
    pthread_t worker;
    pthread_create(&worker, nullptr, work, nullptr);
    for (int tick = 0; tick < 200; tick++) {
        serve();
        if (tick % 40 == 0)
            passing = mmap(nullptr, 1 << 16, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    }
    pthread_join(worker, nullptr);
    wait(nullptr);
    lose();
    scrub();
    if (argc > 1 && !strcmp(argv[1], "crash"))
        *(volatile int *)nullptr = 0;
}
