#include <device_global.cuh>

// The same global as in histogram.cu, though the two are never linked.
DEVICE_GLOBAL(unsigned long long[256], HISTOGRAM);
DEVICE_GLOBAL(double, ENTROPY);

extern "C" __global__ void entropy() {
    double total = 0, bits = 0;
#pragma unroll 1
    for (unsigned long long count : HISTOGRAM) total += count;
#pragma unroll 1
    for (unsigned long long count : HISTOGRAM) {
        if (count > 0) bits += count / total * log2(total / count);
    }
    ENTROPY = bits;
}
