// Uses the standard containers, exceptions and a thread, and leaks one vector.
#include <cstdio>
#include <map>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

// <regex> allocates in many ways, and takes seconds to compile, so only a test that counts allocations asks for it.
#ifdef WITH_REGEX
#include <regex>
static std::string reword(const char *message)
{
    static const std::regex digits("[0-9]+");
    return std::regex_replace(message, digits, "<$&>");
}
#else
static std::string reword(const char *message) { return std::string("<") + message + ">"; }
#endif

namespace shop {
struct Basket {
    std::vector<int> items;
    __attribute__((noinline)) void fill(int count);
};

void Basket::fill(int count)
{
    items.resize(count); // the leak
    items.back() = count;
}
}

int main()
{
    std::map<std::string, std::vector<std::string>> index;
    std::thread([&] {
        for (int i = 0; i < 2000; i++) {
            try {
                throw std::runtime_error("a message that is too long to be stored in place: " + std::to_string(i));
            } catch (const std::exception &error) {
                index[std::to_string(i % 97)].push_back(reword(error.what()));
            }
        }
    }).join();
    (new shop::Basket)->fill(1 << 20);
    std::printf("%zu\n", index.size());
}
