/* Starts Python twice. With the path of libpython it loads and unloads that each time, and otherwise it has Python linked in. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef LINKED
void Py_Initialize(void), Py_Finalize(void);
int PyRun_SimpleString(const char *);
#define FIND(name) name
#else
#define FIND(name) dlsym(library, #name)
#endif

void *volatile kept;

int main(int count, char **words) {
    for (int round = 0; round < 2; round++) {
        void *library = count > 1 ? dlopen(words[1], RTLD_NOW | RTLD_GLOBAL) : NULL;
        char script[99];
        sprintf(script, "def round%d():\n  bytearray(%d)\nround%d()", round, 7700000 + round, round);
        ((void (*)(void))FIND(Py_Initialize))();
        if (((int (*)(const char *))FIND(PyRun_SimpleString))(script))
            return 1;
        ((void (*)(void))FIND(Py_Finalize))();
        if (library)
            dlclose(library);
        kept = malloc(7800000);
    }
    return 0;
}
