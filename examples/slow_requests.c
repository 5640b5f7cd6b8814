/* A service of which two requests in 5,000 are slow: one waits, and one computes. docs/recipes.md finds out why. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define NOT_INLINED __attribute__((noinline))

NOT_INLINED long fetch_from_archive(const char *user) {
    usleep(120000);
    return strlen(user);
}

NOT_INLINED long load_profile(const char *user) {
    return strncmp(user, "former-", 7) == 0 ? fetch_from_archive(user) + 1 : (long)strlen(user);
}

NOT_INLINED long render_rows(int rows) {
    volatile long bytes = 0;
    for (long cell = 0; cell < rows * 400L; cell++) bytes += cell & 3;
    return bytes;
}

NOT_INLINED long handle_request(int id, const char *user, int rows) { return load_profile(user) + render_rows(rows); }

int main(void) {
    long bytes = 0;
    for (int id = 0; id < 5000; id++) {
        char user[32];
        snprintf(user, sizeof user, id == 3141 ? "former-%d" : "user-%d", id % 97);
        bytes += handle_request(id, user, id == 617 ? 250000 : 20);
    }
    printf("%ld bytes served\n", bytes);
}
