/* Threads that do nothing but allocate, load a library, fork, start programs and threads, call functions and take queued
 * signals, and that check each result. A command is answered when every one of them has made progress.
 *
 * It is built without optimisation, so that `mix` starts with several short instructions. */
// flags: -O0
#include "serving.h"

#include <errno.h>
#include <signal.h>
#include <spawn.h>

static char *program;
static _Atomic long signals_taken, sum_of_values;

static void allocate(unsigned long round)
{
    static __thread struct { unsigned long *block, words, mark; } slots[64];
    for (unsigned long i = round * 200; i < (round + 1) * 200; i++) {
        unsigned long mark = (i + (unsigned long)slots) * 0x9e3779b97f4a7c15;
        __auto_type slot = &slots[mark >> 58];
        if (slot->block)
            CHECK(slot->block[0] == slot->mark && slot->block[slot->words - 1] == slot->mark, "a block has changed");
        free(slot->block);
        /* Most are too large for the thread's cache, so the arena's lock is taken. */
        slot->words = 1 + (mark >> 32) % 1000;
        slot->block = malloc(slot->words * sizeof mark);
        slot->block[0] = slot->block[slot->words - 1] = slot->mark = mark;
    }
}

static void load(unsigned long round)
{
    void *library = dlopen("libm.so.6", RTLD_NOW);
    CHECK(((double (*)(double))symbol_of(library, "sqrt"))(9) == 3, "a wrong root");
    dlclose(library);
}

static void wait_for(pid_t child, int code)
{
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child, "no child to wait for: %s", strerror(errno));
    CHECK(status == code << 8, "a child has ended with status %#x", status);
}

static void fork_child(unsigned long round)
{
    pid_t child = fork();
    if (child == 0) {
        churn(100);
        _exit(7);
    }
    wait_for(child, 7);
}

static void spawn_program(unsigned long round)
{
    pid_t child;
    CHECK(!posix_spawn(&child, program, NULL, NULL, (char *[]){program, "child", NULL}, environ), "no program");
    wait_for(child, 8);
}

static void *live_briefly(void *unused)
{
    churn(10);
    return unused;
}

static void start_thread(unsigned long round) { in_thread(live_briefly, NULL); }

OWN_FRAME unsigned long mix(unsigned long value) { return value * 31 + 7; }

static void call(unsigned long round)
{
    for (unsigned long i = round; i < round + 1000; i++)
        CHECK(mix(i) == i * 31 + 7, "a wrong result");
}

static void on_signal(int number, siginfo_t *info, void *context)
{
    sum_of_values += info->si_code == SI_QUEUE ? info->si_value.sival_int : 0;
    signals_taken++;
}

static void send_signal(unsigned long round)
{
    long count = round + 1;
    CHECK(!sigqueue(getpid(), SIGRTMIN, (union sigval){.sival_int = count}), "no signal");
    while (signals_taken < count)
        usleep(100);
    CHECK(signals_taken == count && sum_of_values == count * (count + 1) / 2, "a signal has come twice, or changed");
}

static struct worker {
    void (*step)(unsigned long round);
    _Atomic unsigned long rounds;
} workers[] = {{allocate}, {allocate}, {load}, {fork_child}, {spawn_program}, {start_thread}, {call}, {send_signal}};
enum { WORKERS = sizeof workers / sizeof *workers };

static void *work(void *argument)
{
    struct worker *worker = argument;
    sigset_t mask;
    sigemptyset(&mask);
    sigaddset(&mask, SIGUSR2);
    if (worker->step != allocate && worker->step != call)
        sigaddset(&mask, SIGRTMIN);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    for (sigset_t now = mask;; worker->rounds++) {
        worker->step(worker->rounds);
        pthread_sigmask(SIG_BLOCK, NULL, &now);
        CHECK(!memcmp(&now, &mask, 8), "a signal mask has changed");
    }
    return NULL;
}

int main(int argc, char **argv)
{
    if (argc > 1)
        return churn(100), 8;
    program = argv[0];
    sigaction(SIGRTMIN, &(struct sigaction){.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO}, NULL);
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, NULL);
    pthread_t thread;
    for (int i = 0; i < WORKERS; i++)
        CHECK(!pthread_create(&thread, NULL, work, &workers[i]), "no thread");
    ready();
    /* The main thread is as busy as the others, so that no thread is an easy one to borrow. */
    for (unsigned long round = 0;; say("ok")) {
        while (!input_waits())
            allocate(round++);
        if (!hear())
            _exit(0);
        for (int i = 0; i < WORKERS; i++)
            for (unsigned long seen = workers[i].rounds; workers[i].rounds < seen + 2;)
                usleep(200);
    }
}
