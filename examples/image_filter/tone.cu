#include <thrust/execution_policy.h>
#include <thrust/transform.h>

#include "globals.cuh"

struct LookUp {
    __device__ unsigned char operator()(unsigned char pixel) const { return TONE_CURVE[pixel]; }
};

void apply_tone_curve(unsigned char* pixels, int count) {
    thrust::transform(thrust::device, pixels, pixels + count, pixels, LookUp());
}
