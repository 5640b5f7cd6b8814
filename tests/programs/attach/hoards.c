/* Has two blocks from its start. Each line of input has them hold a hundred more, and loses ten. */
// flags: -O0
#include "leaks/scrub.h"
#include "serving.h"

struct server {
    long requests;
    void **slots;
} *server;

static void serve(void)
{
    for (int i = 0; i < 100; i++)
        server->slots[server->requests++] = calloc(1, 7000);
    for (int i = 0; i < 10; i++)
        memset(malloc(9000), 0, 9000);
}

int main(void)
{
    server = calloc(1, sizeof *server);
    server->slots = calloc(1000, sizeof *server->slots);
    ready();
    while (hear()) {
        serve();
        scrub();
        say("ok");
    }
}
