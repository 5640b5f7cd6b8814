/* Opens an allocator that was linked without start files, and so never calls __gmon_start__. A tool
 * must still hook it before its constructor runs. */
// expect: malloc 743001
#include "common.h"

int main(void)
{
    CHECK(*(void **)symbol_of(dlopen(beside("libbare.so"), RTLD_NOW), "block"), "no block");
    puts("ok");
    return 0;
}
