/* A small program with a large peak and a leak. The README shows what inject says of it.
 *
 *     cc -g examples/leaky.c -o leaky
 *     inject-run ./leaky
 */
#include <stdlib.h>
#include <string.h>

enum { INDEX_BYTES = 48 << 20, REQUESTS = 100000 };

struct session {
    long user;
    char name[16];
};

static char *load_index(void)
{
    char *index = malloc(INDEX_BYTES);
    return index ? memset(index, 1, INDEX_BYTES) : NULL;
}

static struct session *open_session(long user)
{
    struct session *session = calloc(1, sizeof *session);
    if (session)
        session->user = user;
    return session;
}

int main(void)
{
    free(load_index());
    /* The leak: no session is ever freed. */
    for (long user = 0; user < REQUESTS; user++)
        if (!open_session(user))
            return EXIT_FAILURE;
    return EXIT_SUCCESS;
}
