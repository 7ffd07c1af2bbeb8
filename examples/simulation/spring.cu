// One step of a chain of masses on springs, whose ends are fixed.
#include <globals.cuh>

extern "C" __global__ void accelerate() {
    int index = threadIdx.x + 1;
    float stretch = POSITIONS[index - 1] - 2 * POSITIONS[index] + POSITIONS[index + 1];
    VELOCITIES[index] += PARAMS.dt * (PARAMS.spring.stiffness * stretch - PARAMS.spring.damping * VELOCITIES[index]);
}
