/* Limits its address space to 256 MiB, takes half at once, then allocates until refused. A tool
 * must not reserve more than the other half, nor die when its own requests fail. */
// expect: malloc 735077
#include "common.h"
#include <errno.h>
#include <sys/resource.h>

int main(void)
{
    struct rlimit limit = { 256 << 20, 256 << 20 };
    CHECK(!setrlimit(RLIMIT_AS, &limit), "setrlimit failed");
    void *volatile half = malloc(128 << 20);
    CHECK(half, "no room for 128 MiB under a 256 MiB limit");
    void *volatile spare = malloc(2 << 20);
    CHECK(spare, "no room for the spare block");

    void **chain = NULL, **link;
    errno = 0;
    while ((link = malloc(60000))) {
        *link = chain;
        kept = chain = link;
    }
    int refusal = *(volatile int *)&errno;
    churn(20000);
    free(spare);
    void *volatile marker = malloc(735077);

    free(half);
    while ((link = chain)) {
        chain = *link;
        free(link);
    }
    CHECK(refusal == ENOMEM, "refused with errno %d", refusal);
    CHECK(marker, "freed space could not be used again");
    puts("ok");
    return 0;
}
