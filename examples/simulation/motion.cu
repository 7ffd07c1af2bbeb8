// Moves the masses, and counts those that have left the range of a stable integration.
#include <globals.cuh>

extern "C" __global__ void advance(float max_position) {
    int index = threadIdx.x + 1;
    POSITIONS[index] += PARAMS.dt * VELOCITIES[index];
    if (!(fabsf(POSITIONS[index]) <= max_position)) atomicAdd(&ERROR_COUNT, 1);
    if (index == 1) TIME += PARAMS.dt;
}
