// Calls libplugin.so through its import, or else opens it, twice over.
#include "common.h"

int MPI_Outer(int);

int main(void)
{
    for (int round = 0; round < 2; round++) {
#ifdef LINKED
        CHECK(MPI_Outer(2) == 15, "wrong result");
#else
        void *library = dlopen(beside("libplugin.so"), RTLD_LAZY);
        CHECK(((int (*)(int))symbol_of(library, "MPI_Outer"))(2) == 15, "wrong result");
        dlclose(library);
#endif
    }
}
