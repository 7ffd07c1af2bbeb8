// Kernels whose values are globals or, with PLAIN, __device__ variables; with CONSTANT, constants or
// __constant__ variables. Each reads `count` elements of `input`, and writes as many
// to `output`.
#include <device_global.cuh>

template <class T> using Identity = T;
#if defined(PLAIN)
#define GLOBAL(T, NAME, ...) __device__ Identity<T> NAME = __VA_ARGS__
#else
#define GLOBAL DEVICE_GLOBAL
#endif
#if !defined(CONSTANT)
#define VARIABLE GLOBAL
#elif defined(PLAIN)
#define VARIABLE(T, NAME, ...) __constant__ Identity<T> NAME = __VA_ARGS__
#else
#define VARIABLE DEVICE_CONSTANT
#endif
#define KERNEL(NAME) extern "C" __global__ void NAME(const unsigned* input, float* output, int count)
#define FOR_EACH(INDEX) \
    for (int INDEX = blockIdx.x * blockDim.x + threadIdx.x; INDEX < count; INDEX += gridDim.x * blockDim.x)
#define TIMES_4(...) __VA_ARGS__, __VA_ARGS__, __VA_ARGS__, __VA_ARGS__

constexpr int WIDTH = 2048;

VARIABLE(float, CENTRE, 0.5f);
VARIABLE(float, LEFT, 0.125f);
VARIABLE(float, RIGHT, 0.25f);
VARIABLE(float, UP, 0.0625f);
VARIABLE(float, DOWN, 0.03125f);
VARIABLE(float, TIME_STEP, 0.01f);
VARIABLE(float, SOURCE, 3.0f);
VARIABLE(float, DAMPING, 0.9f);
GLOBAL(unsigned[256], BINS, {});
VARIABLE(float[49], TAPS, {TIMES_4(TIMES_4(0.25f, -0.5f, 1.0f)), 2.0f});
VARIABLE(float[16], COEFFICIENTS, {TIMES_4(0.5f, -0.25f, 0.125f, 1.0f)});
VARIABLE(signed char[16], SMALL_TABLE, {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113});
VARIABLE(unsigned char[2048], LARGE_TABLE, {TIMES_4(TIMES_4(TIMES_4(TIMES_4(8, 25, 43, 8, 43, 25, 8, 62))))});

KERNEL(stencil) {
    FOR_EACH(index) {
        auto at = [&](int offset) { return float(input[(index + offset) & (count - 1)] & 255); };
        float flow = CENTRE * at(0) + LEFT * at(-1) + RIGHT * at(1) + UP * at(-WIDTH) + DOWN * at(WIDTH);
        output[index] = DAMPING * (at(0) + TIME_STEP * (flow + SOURCE));
    }
}

KERNEL(histogram) {
    FOR_EACH(index) {
        if (index % 16 == 0) atomicAdd(&BINS[input[index] & 255], 1u);
    }
}

// Makes the histogram's result an output, and clears it.
KERNEL(read_histogram) {
    FOR_EACH(index) output[index] = index < 256 ? atomicExch(&BINS[index], 0) : 0;
}

KERNEL(convolution) {
    FOR_EACH(index) {
        float sum = 0;
#pragma unroll
        for (int row = 0; row < 7; ++row) {
#pragma unroll
            for (int column = 0; column < 7; ++column) {
                sum += TAPS[7 * row + column] * (input[(index + row * WIDTH + column) & (count - 1)] & 255);
            }
            output[index] = sum;
        }
    }
}

KERNEL(polynomial) {
    FOR_EACH(index) {
        float x = (input[index] & 255) / 256.0f, sum = 0;
#pragma unroll
        for (int power = 0; power < 16; ++power) {
            sum = sum * x + COEFFICIENTS[power];
            if (power % 4 == 3) output[index] = sum;
        }
    }
}

KERNEL(dequantise_16) {
    FOR_EACH(index) {
        if (index >= count / 8) return;
        unsigned packed = input[index];
#pragma unroll
        for (int part = 0; part < 8; ++part) output[part * (count / 8) + index] = 0.5f * SMALL_TABLE[packed >> 4 * part & 15];
    }
}

KERNEL(dequantise_2048) {
    FOR_EACH(index) {
        if (index >= count / 8) return;
        unsigned row = input[index] & 255;
#pragma unroll
        for (int part = 0; part < 8; ++part) output[part * (count / 8) + index] = 0.5f * LARGE_TABLE[8 * row + part];
    }
}
