/* What the probes and the other test programs share. */
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(cond, ...) \
    do { if (!(cond)) { printf(__VA_ARGS__); putchar('\n'); fflush(stdout); _exit(1); } } while (0)

/* Storing a block here keeps the compiler from removing its allocation. */
static void *volatile kept __attribute__((unused));

static inline void churn(int rounds)
{
    for (int i = 0; i < rounds; i++) {
        void *volatile p = malloc(24 + i % 900);
        free(p);
    }
}

static inline char *map_anonymous(size_t length)
{
    void *range = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(range != MAP_FAILED, "mmap failed");
    return (char *)range;
}

/* The path of a file in the program's folder. */
static inline const char *beside(const char *name)
{
    static char path[4352];
    ssize_t n = readlink("/proc/self/exe", path, 4096);
    CHECK(n > 0, "cannot find the program's own path");
    path[n] = 0;
    strcpy(strrchr(path, '/') + 1, name);
    return path;
}

/* A symbol of a library that is opened for it. */
static inline void *symbol_of(void *library, const char *name)
{
    void *symbol = library ? dlsym(library, name) : NULL;
    CHECK(symbol, "%s", dlerror());
    return symbol;
}

static inline void reap(pid_t pid, int code, const char *what)
{
    int st = 0;
    CHECK(pid > 0 && waitpid(pid, &st, 0) == pid, "%s: no child to wait for", what);
    CHECK(WIFEXITED(st) && WEXITSTATUS(st) == code, "%s: wait status %#x", what, st);
}

static inline void in_thread(void *(*body)(void *), void *argument)
{
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, body, argument) && !pthread_join(thread, NULL), "no thread");
}

/* A number from the process's status file, such as "VmSize:" (in KiB). */
static inline long status_field(const char *key)
{
    char line[256];
    long value = -1;
    FILE *f = fopen("/proc/self/status", "r");
    CHECK(f, "cannot open the status file");
    while (fgets(line, sizeof line, f))
        if (!strncmp(line, key, strlen(key)))
            value = atol(line + strlen(key));
    fclose(f);
    return value;
}
