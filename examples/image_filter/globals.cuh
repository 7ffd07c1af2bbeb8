#pragma once
#include <device_global.cuh>

DEVICE_CONSTANT(float[5], TAPS, {0, 0, 1, 0, 0});  // was: __constant__ float TAPS[5] = {...};
DEVICE_GLOBAL(unsigned char[256], TONE_CURVE);     // was: __device__ unsigned char TONE_CURVE[256];
DEVICE_GLOBAL(unsigned, CLIP_COUNT);               // was: __device__ unsigned CLIP_COUNT;

// Filters the pixel at `position` of a line with `length` pixels, which lie `stride` apart.
__device__ inline unsigned char filter_pixel(const unsigned char* line, int position, int length, int stride) {
    float sum = 0;
    for (int tap = 0; tap < 5; ++tap) sum += TAPS[tap] * line[min(max(position + tap - 2, 0), length - 1) * stride];
    if (sum < 0 || sum > 255) atomicAdd(&CLIP_COUNT, 1);
    return fminf(fmaxf(sum, 0), 255);
}

void apply_tone_curve(unsigned char* pixels, int count);
extern "C" void filter_columns(const unsigned char* input, unsigned char* output, int width, int height);
