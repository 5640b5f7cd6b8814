/* Uses the C API in the way that its argument names, and prints "ok" if all was as agent.h says. */
#include "common.h"
#include <agent.h>
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>

enum { MARK = 77824 };

static atomic_long heard, released;

static int count(struct agent_event *event, void *unused)
{
    heard += event->size == MARK;
    return 0;
}

static void note_release(void *unused) { released++; }
static void lose_one(void) { munmap(map_anonymous(MARK), MARK); }

static void basics(void)
{
    char missing[200];
    int64_t handle = agent_subscribe(AGENT_UNMAP | AGENT_ALLOC, 0, 0, count, NULL, note_release);
    lose_one();
    kept = malloc(MARK);
    CHECK(!agent_unhooked(SYS_munmap, (uintptr_t[6]){(uintptr_t)map_anonymous(MARK), MARK}), "not unmapped");
    agent_unsubscribe(handle);
    agent_unsubscribe(handle);
    lose_one();
    CHECK(heard == 2 && released == 1, "heard %ld, released %ld", (long)heard, (long)released);
    CHECK(!agent_self_test(1023, missing, sizeof missing), "%s", missing);
    CHECK(agent_subscribe(1 << 20, 0, 0, count, NULL, note_release) == -EINVAL && released == 2, "unknown kind");
    for (int i = 0; i < 64; i++)
        CHECK(agent_subscribe(AGENT_LOAD, 0, 0, count, NULL, NULL) > 0, "refused after %d", i);
    CHECK(agent_subscribe(AGENT_LOAD, 0, 0, count, NULL, NULL) == -EUSERS, "no limit");
}

static void external(void)
{
    char code[2][32];
    void *functions[] = {dlsym(RTLD_DEFAULT, "munmap"), dlsym(RTLD_DEFAULT, "malloc")};
    for (int i = 0; i < 2; i++)
        memcpy(code[i], functions[i], 32);
    agent_subscribe(AGENT_UNMAP, 0, AGENT_EXTERNAL | AGENT_LOCKED, count, NULL, NULL);
    lose_one();
    agent_lock();
    agent_report(AGENT_UNMAP, 4096, MARK);
    CHECK(!heard, "the holder's event was not queued");
    agent_unlock();
    CHECK(heard == 1 && !memcmp(code[0], functions[0], 32) && !memcmp(code[1], functions[1], 32), "hooked");
}

static atomic_long raised;
static void on_timer(int signal)
{
    lose_one();
    raised++;
}

static int count_and_allocate(struct agent_event *event, void *unused)
{
    free(kept = malloc(100));
    return count(event, unused);
}

/* A handler unmaps while its thread is in the callback, in the lock, or between the two. */
static void signals(void)
{
    agent_subscribe(AGENT_UNMAP, 0, AGENT_LOCKED, count_and_allocate, NULL, NULL);
    signal(SIGALRM, on_timer);
    ualarm(200, 200);
    long own = 0;
    for (; raised < 3000; own++) {
        lose_one();
        for (int i = 0; i < 100; i++)
            agent_lock(), agent_unlock();
    }
    signal(SIGALRM, SIG_IGN);
    CHECK(heard == own + raised, "heard %ld of %ld", (long)heard, own + raised);
}

static void *keep_losing(void *unused)
{
    for (;;)
        lose_one(), churn(10);
    return unused;
}

/* Other threads are in the callback and the lock when the process forks. */
static void forks(void)
{
    pthread_t thread;
    int64_t handles[] = {agent_subscribe(AGENT_UNMAP, 0, AGENT_LOCKED, count_and_allocate, NULL, NULL),
                         agent_subscribe(AGENT_UNMAP | AGENT_ALLOC, 0, 0, count_and_allocate, NULL, NULL)};
    for (int i = 0; i < 3; i++)
        pthread_create(&thread, NULL, keep_losing, NULL);
    for (int i = 0; i < 100; i++) {
        pid_t pid = fork();
        if (!pid) {
            alarm(30);
            heard = 0;
            lose_one();
            agent_unsubscribe(handles[0]), agent_unsubscribe(handles[1]);
            _exit(heard);
        }
        reap(pid, 2, "the child");
    }
}

static pthread_mutex_t forbidden = PTHREAD_MUTEX_INITIALIZER;
static int take_mutex(struct agent_event *event, void *unused) { return pthread_mutex_lock(&forbidden); }

static void hang(void)
{
    agent_subscribe(AGENT_UNMAP, 0, 0, take_mutex, NULL, NULL);
    pthread_mutex_lock(&forbidden);
    lose_one();
}

int main(int argc, char **argv)
{
    const struct { const char *name; void (*run)(void); } ways[] = {
        {"basics", basics}, {"external", external}, {"signals", signals}, {"forks", forks}, {"hang", hang}};
    for (size_t i = 0; i < sizeof ways / sizeof *ways; i++)
        if (!strcmp(argv[1], ways[i].name))
            ways[i].run(), dprintf(1, "ok\n");
    _exit(0);
}
