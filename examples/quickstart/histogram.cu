#include <device_global.cuh>

DEVICE_GLOBAL(unsigned char[256], PERMUTATION);
DEVICE_GLOBAL(unsigned long long[256], HISTOGRAM);

// Adds the permuted bytes to the histogram. A block has 256 threads, one for each bin.
extern "C" __global__ void histogram(const unsigned char* bytes, unsigned len) {
    __shared__ unsigned bins[256];
    bins[threadIdx.x] = 0;
    __syncthreads();
    for (unsigned i = blockIdx.x * 256 + threadIdx.x; i < len; i += gridDim.x * 256) {
        atomicAdd(&bins[PERMUTATION[bytes[i]]], 1u);
    }
    __syncthreads();
    atomicAdd(&HISTOGRAM[threadIdx.x], bins[threadIdx.x]);
}
