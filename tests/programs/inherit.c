/* A child frees one inherited block, keeps another, and leaks 7603 bytes of its own. */
#include "common.h"

int main(void)
{
    void *volatile freed = malloc(7601);
    kept = malloc(7602);
    map_anonymous(1 << 20);
    pid_t pid = fork();
    free(freed);
    if (!pid) {
        kept = malloc(7603);
        return 3;
    }
    reap(pid, 3, "the child");
    return 0;
}
