/* A service that does as it is told. It reads letters from the FIFO "commands", and after each prints "done N".
 *
 *   c  fills a cache with 100 blocks of 10,000 bytes    w  forks a worker that holds 3,000,000 bytes, and prints its ID
 *   e  empties the cache                                j  runs 700 jobs, which each make 40 blocks and keep one
 *   s  opens 2,000 sessions of 50 bytes                 b  is busy: makes and frees 1,000,000 blocks, and prints their bytes
 *   q  exits
 */
#include <fcntl.h>
#include <sys/stat.h>

#include "common.h"

#define FRAME __attribute__((noipa)) static

enum { MAX_CACHED = 100000, JOBS = 700, LARGE_JOB = 123, SLOTS = 4096 };

static void *cache[MAX_CACHED];
static int cached;

FRAME void load_settings(void) { kept = malloc(7001); }
FRAME void open_session(void) { kept = malloc(50); }
FRAME void make_workspace(void) { kept = malloc(3000000); }
FRAME void load_large_input(void) { free(kept = malloc(9000000)); }

FRAME void fill_cache(void)
{
    for (int i = 0; i < 100 && cached < MAX_CACHED; i++)
        cache[cached++] = malloc(10000);
}

FRAME void do_job(int steps)
{
    void *block = kept = malloc(1001);
    if (steps == 1)
        return;
    do_job(steps - 1);
    free(block);
}

/* The sizes and the order compress badly. */
FRAME unsigned long be_busy(void)
{
    static void *slots[SLOTS];
    unsigned long random = 1, bytes = 0;
    for (int i = 0; i < 1000000; i++) {
        random = random * 6364136223846793005 + 1442695040888963407;
        size_t size = 1 + (random >> 32) % 1000;
        free(slots[random >> 52]);
        slots[random >> 52] = malloc(size);
        bytes += size;
    }
    for (int i = 0; i < SLOTS; i++) {
        free(slots[i]);
        slots[i] = NULL;
    }
    return bytes;
}

/* Unlike printf, it allocates nothing. */
static void say(const char *word, unsigned long number)
{
    char line[64];
    int length = snprintf(line, sizeof line, "%s %lu\n", word, number);
    CHECK(write(1, line, length) == length, "no output");
}

/* The worker ends when its parent does. */
static void start_worker(void)
{
    int ends[2];
    char byte;
    CHECK(!pipe(ends), "no pipe");
    if (fork())
        return;
    close(ends[1]);
    make_workspace();
    say("worker", getpid());
    _exit(read(ends[0], &byte, 1));
}

static void run_jobs(char *program)
{
    for (int i = 0; i < JOBS; i++) {
        pid_t job = fork();
        if (!job)
            _exit(execl(program, program, i == LARGE_JOB ? "large" : "small", NULL));
        reap(job, 0, "job");
    }
}

int main(int argc, char **argv)
{
    if (argc > 1) {
        if (!strcmp(argv[1], "large"))
            load_large_input();
        do_job(40);
        return 0;
    }
    alarm(600);
    unlink("commands");
    CHECK(!mkfifo("commands", 0600), "no FIFO");
    int commands = open("commands", O_RDWR | O_CLOEXEC);
    load_settings();
    say("pid", getpid());
    char letter;
    for (unsigned long done = 0; say("done", done), read(commands, &letter, 1) == 1 && letter != 'q'; done++) {
        if (letter == 'c')
            fill_cache();
        while (letter == 'e' && cached)
            free(cache[--cached]);
        for (int i = 0; letter == 's' && i < 2000; i++)
            open_session();
        if (letter == 'w')
            start_worker();
        if (letter == 'j')
            run_jobs(argv[0]);
        if (letter == 'b')
            say("bytes", be_busy());
    }
}
