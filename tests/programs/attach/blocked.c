/* Waits for each command in the call that its argument names, and then allocates. Only SIGUSR1 may cut a call short. */
#include "serving.h"

#include <errno.h>
#include <signal.h>
#include <sys/epoll.h>
#include <time.h>

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void ignore(int signal) {}

static void await_input(const char *call, int epoll)
{
    struct pollfd input = {.fd = 0, .events = POLLIN};
    struct epoll_event event;
    if (!strcmp(call, "poll"))
        CHECK(poll(&input, 1, 600000) == 1, "poll came back with no input");
    if (!strcmp(call, "epoll_wait"))
        CHECK(epoll_wait(epoll, &event, 1, 600000) == 1, "epoll_wait came back with no input");
    while (!strcmp(call, "nanosleep") && !input_waits()) {
        double start = now();
        CHECK(!nanosleep(&(struct timespec){.tv_nsec = 200000000}, NULL), "nanosleep was interrupted");
        CHECK(now() - start > 0.199, "nanosleep came back early");
    }
}

int main(int argc, char **argv)
{
    int epoll = epoll_create1(0);
    CHECK(argc == 2 && !epoll_ctl(epoll, EPOLL_CTL_ADD, 0, &(struct epoll_event){.events = EPOLLIN}), "cannot start");
    signal(SIGUSR1, ignore);
    ready();
    if (!strcmp(argv[1], "pause"))
        say(pause() == -1 && errno == EINTR ? "woken" : "pause has gone wrong");
    for (; await_input(argv[1], epoll), hear(); say("ok"))
        kept = malloc(7003);
}
