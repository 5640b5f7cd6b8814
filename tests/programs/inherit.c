/* A child frees one inherited block, keeps another, and leaks 7603 bytes of its own. */
#include "common.h"

int main(void)
{
    void *volatile freed = malloc(7601);
    kept = malloc(7602);
    map_anonymous(1 << 20);
    int turn[2];
    CHECK(!pipe(turn), "no pipe");
    pid_t pid = fork();
    free(freed);
    // The child waits for the parent's free, which the peak depends on.
    close(turn[1]);
    if (!pid) {
        CHECK(read(turn[0], &pid, 1) == 0, "no turn");
        kept = malloc(7603);
        return 3;
    }
    reap(pid, 3, "the child");
    return 0;
}
