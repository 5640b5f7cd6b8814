/* Leaks 10 MB of heap and 40 MiB of mappings, leaves 60 MB of holes in its heap, and reserves 1 GiB. With an
 * argument, it makes 64 MiB of that accessible. */
#include "common.h"

#ifndef SESSIONS
#define SESSIONS 10000
#endif

__attribute__((noipa)) static void remember_session(void) { kept = memset(malloc(1000), 1, 1000); }
__attribute__((noipa)) static void map_buffer(void) { kept = memset(map_anonymous(1 << 20), 1, 1 << 20); }
__attribute__((noipa)) static void reserve_arena(void) { kept = mmap(NULL, 1 << 30, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

__attribute__((noipa)) static void serve_requests(void)
{
    static void *requests[SESSIONS];
    for (int i = 0; i < SESSIONS; i++) {
        kept = requests[i] = memset(malloc(6000), 1, 6000);
        remember_session();
        if (i % (SESSIONS / 40) == 0)
            map_buffer();
    }
    for (int i = 0; i < SESSIONS; i++)
        free(requests[i]);
}

int main(int argc, char **argv)
{
    reserve_arena();
    CHECK(argc == 1 || !mprotect(kept, 64 << 20, PROT_READ | PROT_WRITE), "mprotect failed");
    serve_requests();
    churn(5000);
    puts("served");
}
