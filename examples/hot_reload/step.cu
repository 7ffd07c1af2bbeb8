// main.rs defines RULE.
#include <device_global.cuh>

constexpr int WIDTH = 1024;

DEVICE_GLOBAL(unsigned char[WIDTH], CELLS);
DEVICE_GLOBAL(unsigned, GENERATION);

// One block, with a thread for each cell. Bit 0 of a cell is its state, and bit 1 the one before.
extern "C" __global__ void step() {
    int i = threadIdx.x, cell = CELLS[i];
    int left = CELLS[(i + WIDTH - 1) % WIDTH] & 1, right = CELLS[(i + 1) % WIDTH] & 1;
    int next = (RULE >> (left * 4 + (cell & 1) * 2 + right) ^ cell >> 1) & 1;
    __syncthreads();
    CELLS[i] = (cell & 1) * 2 + next;
    if (i == 0) GENERATION += 1;
}
