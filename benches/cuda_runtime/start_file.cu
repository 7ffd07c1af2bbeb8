// One of the files of `runtime-start`: 100 globals of 64 B or, with PLAIN, its own variables.
#include "start.cuh"

#define TEN(X, TENS) X(TENS##0) X(TENS##1) X(TENS##2) X(TENS##3) X(TENS##4) X(TENS##5) X(TENS##6) X(TENS##7) X(TENS##8) X(TENS##9)
#define HUNDRED(X) TEN(X, 10) TEN(X, 11) TEN(X, 12) TEN(X, 13) TEN(X, 14) TEN(X, 15) TEN(X, 16) TEN(X, 17) TEN(X, 18) TEN(X, 19)
#ifdef PLAIN
#define DECLARE(NUMBER) __device__ unsigned long long G##NUMBER[8] = {NUMBER};
#else
#define DECLARE(NUMBER) DEVICE_GLOBAL(unsigned long long[8], G##NUMBER, {NUMBER});
#endif
HUNDRED(DECLARE)

static __global__ void add(unsigned long long* sum) { *sum += G100[0] + G199[0]; }
static const bool is_listed = add_launcher([](unsigned long long* sum) { add<<<1, 1>>>(sum); });
