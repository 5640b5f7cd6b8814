/* Takes the address of `free`, starts a thread, and only then subscribes. If that is allowed, it frees a block of the
 * callback's through that address. */
#include "common.h"
#include <agent.h>
#include <errno.h>

static void *volatile from_callback;

static int allocate(struct agent_event *event, void *context)
{
    if (event->size == 7301)
        from_callback = malloc(100);
    return 0;
}

static void *idle(void *unused)
{
    pause();
    return NULL;
}

int main(void)
{
    void (*volatile saved_free)(void *) = symbol_of(dlopen(NULL, RTLD_NOW), "free");
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, idle, NULL), "no thread");
    for (int attempt = 0; attempt < 2; attempt++) {
        if (agent_subscribe(AGENT_ALLOC, 0, 0, allocate, NULL, NULL) == -ENOTSUP) {
            puts("refused");
            continue;
        }
        void *volatile block = malloc(7301);
        CHECK(block && from_callback, "no callback");
        saved_free(from_callback);
        puts("freed");
    }
    return 0;
}
