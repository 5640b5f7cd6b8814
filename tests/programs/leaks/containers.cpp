// Keeps memory in the ways of C++: in containers that destructors empty, and by pointers into the middle of blocks.
// flags: -O1
#include <map>
#include <memory>
#include <string>
#include <vector>

struct Reader { virtual ~Reader() = default; long position = 0; };
struct Writer { virtual ~Writer() = default; long position = 0; };
struct Stream : Reader, Writer {};

namespace shop {
struct Catalogue {
    long version = 1;
    std::map<int, std::string> descriptions;
    std::vector<char> index;
} catalogue;
}

Writer *second_base;
std::string *counted_array;

int main()
{
    for (int id = 0; id < 1000; id++)
        shop::catalogue.descriptions[id] = std::string(999, 'x');
    shop::catalogue.index.resize(300000);
    second_base = new Stream;
    counted_array = new std::string[3];
}
