/* Loads a library into a new linker namespace, where it has a libc of its own and no preloaded
 * library. A tool must see that libc's calls too, from the library's constructor on. */
// expect: malloc 742001
// expect: malloc 742002
// expect: mmap 745472
#include "common.h"

int main(void)
{
    for (int round = 0; round < 3; round++) {
        void *library = dlmopen(LM_ID_NEWLM, beside("libguest.so"), RTLD_NOW);
        ((void (*)(void))symbol_of(library, "work"))();
        CHECK(!dlclose(library), "cannot close it");
    }
    puts("ok");
    return 0;
}
