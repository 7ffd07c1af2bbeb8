// With PLAIN these are CUDA's own variables, and symbol_calls.cu includes the other file.
#pragma once

struct Pair {
    int first;
    double second;
};

#ifdef PLAIN
__device__ int COUNT = 40;
__device__ unsigned BINS[8];
__device__ Pair UNUSED = {3, 4.5};
__constant__ int TAPS[4] = {1, 2, 3, 4};
__constant__ int UNUSED_TAP;
namespace physics {
__constant__ Pair STEP = {7, 0.5};
}
#else
#include <device_global.cuh>
DEVICE_GLOBAL(int, COUNT, 40);
DEVICE_GLOBAL(unsigned[8], BINS);
DEVICE_GLOBAL(Pair, UNUSED, {3, 4.5});
DEVICE_CONSTANT(int[4], TAPS, {1, 2, 3, 4});
DEVICE_CONSTANT(int, UNUSED_TAP);
namespace physics {
DEVICE_CONSTANT(Pair, STEP, {7, 0.5});
}
#endif

// Each adds 1 to COUNT, and stores the number whose digits are TAPS in BINS[bin].
__device__ static inline void store_taps(int bin) {
    atomicAdd(&COUNT, 1);
    BINS[bin] = 0;
    for (int tap : TAPS) BINS[bin] = 10 * BINS[bin] + tap;
}
void launch_in_other_file(int bin, cudaStream_t stream);
