// `runtime-start`: prints the nanoseconds from a live context to the end of a kernel of each file.
#include <chrono>
#include <cstdio>

#include "start.cuh"

static void (*launchers[64])(unsigned long long*);
static unsigned launcher_count;

bool add_launcher(void (*launch)(unsigned long long*)) { return launchers[launcher_count++] = launch; }

int main() {
    unsigned long long *sum, result = 0;
    if (cudaMalloc(&sum, sizeof *sum) || cudaMemset(sum, 0, sizeof *sum) || cudaDeviceSynchronize()) return 1;
    auto start = std::chrono::steady_clock::now();
#ifndef PLAIN
    if (dg::cuda::attach()) return 1;
#endif
    for (unsigned index = 0; index < launcher_count; ++index) launchers[index](sum);
    cudaMemcpy(&result, sum, sizeof result, cudaMemcpyDeviceToHost);
    std::printf("%ld\n", long((std::chrono::steady_clock::now() - start).count()));
    return result != 299 * launcher_count;
}
