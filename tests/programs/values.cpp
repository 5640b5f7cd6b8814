// Calls functions with the kinds of value that only C++ has.
#include <cstdio>
#include <string>
#include <string_view>

#define FRAME __attribute__((noipa))

struct Table {
    int rows = 3;
    FRAME long take_method(int row, const char *column) const { return rows * row + *column; }
};

// The result and the string are passed by their addresses, and the view in two registers.
FRAME std::string take_objects(std::string owned, int first, std::string_view view, int second) {
    return owned + std::string(view) + std::to_string(first + second);
}

FRAME size_t take_reference(const std::string &text, int extra) { return text.size() + extra; }

int main(int argc, char **) {
    Table table;
    std::string joined = take_objects("left", argc + 10, std::string_view("rightmost", 5), argc + 20);
    std::printf("%ld %zu\n", table.take_method(argc + 1, "a"), take_reference(joined, argc + 30));
}
