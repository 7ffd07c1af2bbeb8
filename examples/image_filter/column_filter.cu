// The plugin. It has no code for the globals but their declarations.
#include "globals.cuh"

static __global__ void filter(const unsigned char* input, unsigned char* output, int width, int height) {
    for (int x = threadIdx.x, y = blockIdx.x; x < width; x += blockDim.x) {
        output[y * width + x] = filter_pixel(input + x, y, height, width);
    }
}

void filter_columns(const unsigned char* input, unsigned char* output, int width, int height) {
    filter<<<height, 256>>>(input, output, width, height);
}
