// Allocates and frees in a burst, and in between gives itself the size of its next block as its name.
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>

static void *volatile kept;

int main(void) {
    for (int size = 10000; size < 12000; size++) {
        char name[16];
        snprintf(name, sizeof name, "%d", size);
        prctl(PR_SET_NAME, name);
        for (int i = 0; i < 20; i++) {
            kept = malloc(i % 19 ? 24 : size);
            free(kept);
        }
    }
}
