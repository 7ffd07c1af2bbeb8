#include <device_global.cuh>

constexpr int SIDE = 128, TAPS = 5;

DEVICE_GLOBAL(unsigned char[SIDE][SIDE], PICTURE);
DEVICE_GLOBAL(int[TAPS * TAPS], FILTER);

// One thread for each pixel. The picture wraps around at its edges.
static __device__ void convolve_pixel(int* output, const int* filter) {
    unsigned pixel = blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= SIDE * SIDE) return;
    unsigned top = pixel / SIDE + SIDE - TAPS / 2, left = pixel % SIDE + SIDE - TAPS / 2;
    int sum = 0;
    for (unsigned tap = 0; tap < TAPS * TAPS; ++tap) {
        sum += filter[tap] * PICTURE[(top + tap / TAPS) % SIDE][(left + tap % TAPS) % SIDE];
    }
    output[pixel] = sum;
}

extern "C" __global__ void with_global(int* output) { convolve_pixel(output, FILTER); }

extern "C" __global__ void with_buffer(int* output, const int* filter) {
    convolve_pixel(output, filter);
}
