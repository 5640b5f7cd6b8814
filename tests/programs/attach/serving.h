/* The program's side of `Service` in the tests: it says "ready", and answers each line of input. Nothing here allocates. */
#pragma once
#include "common.h"

#include <poll.h>
#include <sys/prctl.h>

#define OWN_FRAME __attribute__((noinline, noipa))

static inline void say(const char *text)
{
    char line[200];
    char *end = stpcpy(line, text);
    *end++ = '\n';
    if (write(1, line, end - line) < 0)
        _exit(2);
}

/* Yama would otherwise let only an ancestor attach. A forked child has to ask again. */
static inline void allow_attaching(void) { prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0); }

static inline void ready(void)
{
    allow_attaching();
    say("ready");
}

/* The next command, or NULL at the end of the input. */
static inline const char *hear(void)
{
    static char line[64];
    for (char *at = line; at < line + sizeof line; at++) {
        ssize_t got = read(0, at, 1);
        CHECK(got >= 0, "read was interrupted");
        if (got == 0)
            break;
        if (*at == '\n')
            return *at = 0, line;
    }
    return NULL;
}

static inline int input_waits(void) { return poll(&(struct pollfd){.fd = 0, .events = POLLIN}, 1, 0) > 0; }
