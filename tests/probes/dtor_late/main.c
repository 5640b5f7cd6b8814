/* Allocates in a linked library's destructor and then in the last flush of a stream, both after a
 * preloaded library's destructor. A tool must keep working, and recording, to the very end. */
// flags: -llate
// expect: malloc 710199
// expect: malloc 710510
#include "common.h"

extern volatile int destructor_ran;

static ssize_t last_flush(void *cookie, const char *data, size_t size)
{
    (void)cookie, (void)data;
    kept = malloc(710510);
    if (!kept || destructor_ran != 1) {
        dprintf(1, "last flush: block %p, destructor ran %d times\n", kept, destructor_ran);
        _exit(1);
    }
    free(kept);
    if (write(1, "ok\n", 3) != 3)
        _exit(1);
    return size;
}

int main(void)
{
    FILE *f = fopencookie(NULL, "w", (cookie_io_functions_t){ .write = last_flush });
    CHECK(f && fputc('x', f) == 'x', "cannot set up the stream");
    return 0;
}
