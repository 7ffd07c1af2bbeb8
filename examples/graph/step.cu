#include <device_global.cuh>

DEVICE_GLOBAL(float[1024], TEMPERATURES);
DEVICE_GLOBAL(float, AMBIENT);
DEVICE_GLOBAL(float, RATE);
DEVICE_GLOBAL(unsigned, STEPS);

// One thread for each body. Each moves towards the ambient temperature, and later bodies faster.
extern "C" __global__ void step() {
    unsigned body = threadIdx.x;
    float temperature = TEMPERATURES[body];
    TEMPERATURES[body] = fmaf(RATE * (body + 1), AMBIENT - temperature, temperature);
    if (body == 0) STEPS += 1;
}
