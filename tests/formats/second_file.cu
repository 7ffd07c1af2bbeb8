// Linked with every_kind.cu, which also declares GAIN.
#include <device_global.cuh>

DEVICE_GLOBAL(float, GAIN, 2.5f);
DEVICE_GLOBAL(int[3], SECOND);

extern "C" __global__ void second() { SECOND[0] = GAIN; }
