// Every way to declare a global. It is compiled, and never run.
#include <device_global.cuh>

struct alignas(64) Body { float mass; };

DEVICE_GLOBAL(float, GAIN, 2.5f);
DEVICE_GLOBAL(unsigned[256], BINS);
DEVICE_GLOBAL(short[3][5], GRID, {{1, 2}, {-3}});
DEVICE_GLOBAL(Body, BODY, Body{1});
DEVICE_GLOBAL(const double, SCALE, -0.5);
DEVICE_GLOBAL(volatile int, STOP, 0);
DEVICE_GLOBAL(char[5ull << 30], VAST);
DEVICE_GLOBAL(int, UNUSED);
extern "C" {
DEVICE_GLOBAL(unsigned long long, COUNT);
}
namespace physics::fluids {
DEVICE_GLOBAL(double, DENSITY, 1000);
DEVICE_CONSTANT(float[3], TAPS, {1, 2, 1});
DEVICE_CONSTANT(double, UNUSED_TAP);
}

// These have a slot's size, and are not slots.
__device__ unsigned char plain[16] = {1, 2, 3};
__constant__ char constant[16] = "DEGLOBAL";
__device__ char zeros[16];
__shared__ float tile[8192];

extern "C" __global__ void use_all(float* out) {
    while (!STOP) tile[threadIdx.x] += GAIN * SCALE * physics::fluids::DENSITY;
    atomicAdd(&COUNT, BINS[3] + GRID[2][4] + VAST[1ull << 32]);
    __syncthreads();
    *out = BODY.mass + physics::fluids::TAPS[1] + tile[1] + plain[threadIdx.x] + constant[threadIdx.x] + zeros[threadIdx.x];
}
