// Sharpens a grey image and applies a tone curve. usage: image_filter PLUGIN < INPUT.pgm > OUTPUT.pgm
#include <dlfcn.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "globals.cuh"

static __global__ void filter_rows(const unsigned char* input, unsigned char* output, int width) {
    for (int x = threadIdx.x, y = blockIdx.x; x < width; x += blockDim.x) {
        output[y * width + x] = filter_pixel(input + y * width, x, width, 1);
    }
}

static void require(bool condition, const char* message) {
    if (!condition) std::fprintf(stderr, "%s\n", message), std::exit(1);
}

static void check(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }

int main(int argument_count, char** arguments) {
    require(argument_count == 2, "usage: image_filter PLUGIN < INPUT.pgm > OUTPUT.pgm");
    check(dg::cuda::attach());  // the only new line

    const float taps[5] = {-0.125f, -0.25f, 1.75f, -0.25f, -0.125f};
    unsigned char curve[256];
    for (int level = 0; level < 256; ++level) curve[level] = std::lround(255 * std::sqrt(level / 255.0));
    check(cudaMemcpyToSymbol(TAPS, taps, sizeof TAPS));
    check(cudaMemcpyToSymbol(TONE_CURVE, curve, sizeof TONE_CURVE));

    void* plugin = dlopen(arguments[1], RTLD_NOW);
    auto filter_in_plugin = plugin ? reinterpret_cast<decltype(&filter_columns)>(dlsym(plugin, "filter_columns")) : nullptr;
    require(filter_in_plugin, dlerror());

    int width = 0, height = 0, max_level = 0;
    int field_count = std::scanf("P5 %5d %5d %d%*c", &width, &height, &max_level);
    require(field_count == 3 && width > 0 && height > 0 && max_level == 255 && double(width) * height < 2e9,
            "the input must be a binary PGM of 8 bits, with no comments and under 2e9 pixels");
    size_t count = size_t(width) * height;
    unsigned char *pixels, *rows;
    check(cudaMallocManaged(&pixels, count));
    check(cudaMalloc(&rows, count));
    require(std::fread(pixels, 1, count, stdin) == count, "the input ends before its last pixel");

    filter_rows<<<height, 256>>>(pixels, rows, width);
    filter_in_plugin(rows, pixels, width, height);
    apply_tone_curve(pixels, count);
    unsigned clip_count;
    check(cudaMemcpyFromSymbol(&clip_count, CLIP_COUNT, sizeof clip_count));

    std::printf("P5 %d %d 255\n", width, height);
    require(std::fwrite(pixels, 1, count, stdout) == count, "cannot write the output");
    std::fprintf(stderr, "%u values were clipped\n", clip_count);
    check(cudaFree(pixels));
    check(cudaFree(rows));
}
