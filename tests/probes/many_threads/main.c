/* Runs 3000 short threads one after another, each allocating. A tool must give back or reuse what
 * it keeps per thread: address space may grow by 64 MiB at most, descriptors by 8. */
// expect: malloc 736854
#include "common.h"
#include <dirent.h>

static void *run(void *mark)
{
    churn(5);
    if (mark)
        kept = malloc(736854);
    return NULL;
}

static void run_threads(int count, int mark_last)
{
    for (int i = 1; i <= count; i++) {
        pthread_t t;
        CHECK(!pthread_create(&t, NULL, run, mark_last && i == count ? "mark" : NULL), "no thread %d", i);
        pthread_join(t, NULL);
    }
}

static int descriptors(void)
{
    int n = 0;
    DIR *d = opendir("/proc/self/fd");
    CHECK(d, "cannot list descriptors");
    while (readdir(d))
        n++;
    closedir(d);
    return n;
}

int main(void)
{
    run_threads(50, 0);
    long size = status_field("VmSize:");
    int fds = descriptors();
    run_threads(2950, 1);
    size = status_field("VmSize:") - size;
    fds = descriptors() - fds;
    CHECK(size <= 64 * 1024, "address space grew by %ld KiB", size);
    CHECK(fds <= 8, "%d more descriptors are open", fds);
    puts("ok");
    return 0;
}
