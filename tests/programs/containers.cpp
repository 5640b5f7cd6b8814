// Uses the standard containers, exceptions and a thread, and leaks one vector.
#include <cstdio>
#include <map>
#include <regex>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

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
    const std::regex digits("[0-9]+");
    std::thread([&] {
        for (int i = 0; i < 2000; i++) {
            try {
                throw std::runtime_error("a message that is too long to be stored in place: " + std::to_string(i));
            } catch (const std::exception &error) {
                index[std::to_string(i % 97)].push_back(std::regex_replace(error.what(), digits, "<$&>"));
            }
        }
    }).join();
    (new shop::Basket)->fill(1 << 20);
    std::printf("%zu\n", index.size());
}
