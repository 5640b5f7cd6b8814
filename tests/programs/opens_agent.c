/* Usage: opens_agent LIBRARY. Asks for a trace with setenv, opens the agent, and allocates. */
#include "common.h"

int main(int argc, char **argv)
{
    setenv("INJECT_OUTPUT", "trace", 1);
    CHECK(dlopen(argv[1], RTLD_NOW), "%s", dlerror());
    kept = malloc(7001);
}
