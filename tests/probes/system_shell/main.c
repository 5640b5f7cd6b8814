/* Runs a shell through system, whose child shares its memory until the exec. A tool must leave the parent
 * as it was, and the status too. */
// expect: malloc 716463
#include "common.h"

int main(void)
{
    int status = system("exit 7");
    CHECK(WIFEXITED(status) && WEXITSTATUS(status) == 7, "system: status %#x", status);
    kept = malloc(716463);
    puts("ok");
    return 0;
}
