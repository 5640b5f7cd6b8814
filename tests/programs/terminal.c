/* terminal KEYS COMMAND...: runs the command on a new terminal. When that shows "ready", it types the keys, or if they
 * are "kill", sends SIGINT to the command's process group. It prints what the terminal shows, and how the command ended. */
#include "common.h"
#include <fcntl.h>
#include <signal.h>

int main(int argc, char **argv)
{
    static char shown[1 << 16];
    int keyboard = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC), status, length = 0, has_typed = 0;
    CHECK(keyboard >= 0 && !grantpt(keyboard) && !unlockpt(keyboard), "no terminal");
    pid_t child = fork();
    if (!child) {
        setsid();
        int terminal = open(ptsname(keyboard), O_RDWR);
        for (int stream = 0; stream < 3; stream++)
            dup2(terminal, stream);
        signal(SIGINT, SIG_DFL);
        signal(SIGQUIT, SIG_DFL);
        execvp(argv[2], argv + 2);
        _exit(127);
    }
    for (int count; (count = read(keyboard, shown + length, sizeof shown - 1 - length)) > 0; length += count) {
        if (has_typed || !strstr(shown, "ready"))
            continue;
        has_typed = 1;
        CHECK(strcmp(argv[1], "kill") ? write(keyboard, argv[1], strlen(argv[1])) > 0 : !kill(-child, SIGINT), "no keys");
    }
    CHECK(waitpid(child, &status, 0) == child, "no child");
    printf("%s\n%s %d\n", shown, WIFEXITED(status) ? "exit" : "signal", WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status));
    return 0;
}
