// Methods, virtual calls, templates and overloads, for a comparison with another tracer.
#define FRAME __attribute__((noipa))

namespace app {

struct Shape {
    virtual double area(double scale) const = 0;
};

template <typename T> FRAME T twice(T value) { return value + value; }

struct Square : Shape {
    FRAME double area(double scale) const override { return twice(scale) * 2; }
};

struct Line : Shape {
    FRAME double area(double scale) const override { return twice(static_cast<long>(scale)) - 7; }
};

FRAME int length(const char *text) { return *text ? 1 + length(text + 1) : 0; }
FRAME int length(int number, const int &base) { return number ? 1 + length(number / base, base) : 0; }

FRAME double run(const Shape &shape, int round) { return shape.area(round + 0.5) + length("four") + length(round * 37, 10); }

}

int main() {
    for (int round = 0; round < 9; round++) {
        app::run(app::Square(), round);
        app::run(app::Line(), -round);
    }
}
