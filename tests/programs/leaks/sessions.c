/* One global keeps 20 MB through a hash table and its lists, and another a block of 5 MB. */
// flags: -O0 -Wl,-z,now
#include "scrub.h"

enum { BUCKETS = 1024, SESSIONS = 10000 };

struct session {
    struct session *next;
    char *data;
    long id, hits;
};

struct {
    long count;
    struct session **buckets;
} session_cache;

char *io_buffer;

static void remember(long id) {
    struct session **bucket = &session_cache.buckets[id % BUCKETS];
    struct session *session = malloc(sizeof *session);
    *session = (struct session){.next = *bucket, .data = calloc(1, 1968), .id = id};
    *bucket = session;
    session_cache.count++;
}

static void start(void) {
    io_buffer = calloc(1, 5000000);
    session_cache.buckets = calloc(BUCKETS, sizeof *session_cache.buckets);
}

int main(void) {
    start();
    for (long id = 0; id < SESSIONS; id++)
        remember(id);
    scrub();
}
