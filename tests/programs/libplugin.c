// A library with a function that only it can call.
__attribute__((noipa)) static int inner(int x) { return x * x + 1; }

int MPI_Outer(int x) { return inner(x) + inner(x + 1); }
