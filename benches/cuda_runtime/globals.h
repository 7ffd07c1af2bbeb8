// The 64 globals of both sides, g00 to g77, and the kernel that consumes them.
#define EIGHT(X, n) X(g##n##0) X(g##n##1) X(g##n##2) X(g##n##3) X(g##n##4) X(g##n##5) X(g##n##6) X(g##n##7)
#define ALL(X) EIGHT(X, 0) EIGHT(X, 1) EIGHT(X, 2) EIGHT(X, 3) EIGHT(X, 4) EIGHT(X, 5) EIGHT(X, 6) EIGHT(X, 7)

using Value = unsigned long long;

// Adds one global to a running total, which shows afterwards that every launch saw its write.
#define CASE(name) if (chosen-- == 0) *total += name;
#define CONSUME(kernel) \
    extern "C" __global__ void kernel(int chosen, Value* total) { ALL(CASE) }
