// Frees all that it allocates, and leaves the runtime with buffers of its own.
#include "common.h"
#include <clocale>
#include <iostream>
#include <pwd.h>
#include <thread>

int main(int argc, char **argv)
{
    time_t now = time(nullptr);
    std::ios::sync_with_stdio(false);
    setlocale(LC_ALL, "C.UTF-8");
    setenv("TIDY", "yes", 1);
    printf("%d %d\n", localtime(&now)->tm_year > 0, getpwuid(0) != nullptr);
    std::thread([] { std::cout << std::string(100, '.') << std::endl; }).join();
    dlopen("libm.so.6", RTLD_NOW), dlopen("no such library", RTLD_NOW);
    if (argc > 1)
        kept = strdup(argv[1]);
}
