/* Starts itself in every way there is. Each descendant leaks a block of its own size, from 7501 up,
 * and prints the variables that it sees. */
#include "common.h"
#include <fcntl.h>
#include <spawn.h>

static char *const only[] = {"ONLY=this", NULL};

static int exec_by(int way, char *self, char *size)
{
    char *const words[] = {self, size, NULL};
    switch (way) {
    case 0: return execve(self, words, only);
    case 1: return execle(self, self, size, NULL, only);
    case 2: return execvpe(self, words, only);
    case 3: return fexecve(open(self, O_RDONLY | O_CLOEXEC), words, only);
    case 4: return execveat(AT_FDCWD, self, words, only, 0);
    case 5: return execv(self, words);
    case 6: return execl(self, self, size, NULL);
    case 7: return execvp(self, words);
    default: return execlp(self, self, size, NULL);
    }
}

int main(int argc, char **argv)
{
    if (argc > 1) {
        kept = malloc(atoi(argv[1]));
        for (char **entry = environ; *entry; entry++)
            if (strncmp(*entry, "PWD=", 4))
                puts(*entry);
        return 0;
    }
    pid_t pid;
    char size[8];
    environ = (char **)only;
    for (int way = 0; way < 9; way++) {
        sprintf(size, "%d", 7501 + way);
        if (!(pid = fork()))
            _exit(exec_by(way, argv[0], size));
        reap(pid, 0, size);
    }
    if (!(pid = vfork()))
        _exit(execve(argv[0], (char *[]){argv[0], "7510", NULL}, only));
    reap(pid, 0, "vfork");
    CHECK(!posix_spawn(&pid, argv[0], NULL, NULL, (char *[]){argv[0], "7511", NULL}, only), "no spawn");
    reap(pid, 0, "posix_spawn");
    CHECK(!system("./family 7512") && !pclose(popen("./family 7513", "w")), "no shell");
    return 0;
}
