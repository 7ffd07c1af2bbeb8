// The program's second file, and the plugin.
#include "globals.cuh"

static __global__ void store_in_other_file(int bin) { store_taps(bin); }

#ifdef PLUGIN
DEVICE_GLOBAL(int, PLUGIN_COUNT, 100);
static __global__ void count_in_plugin() { BINS[7] = ++PLUGIN_COUNT; }

extern "C" cudaError_t launch_in_plugin(int bin) {
    store_in_other_file<<<1, 1>>>(bin);
    count_in_plugin<<<1, 1>>>();
    return cudaDeviceSynchronize();
}

// Its constructor sees the program's values, and its destructor's write fails.
static struct Watcher {
    Watcher() { store_in_other_file<<<1, 1>>>(6), cudaDeviceSynchronize(), cudaGetLastError(); }
    ~Watcher() {
        int tap = 1;
        cudaMemcpyToSymbol(TAPS, &tap, sizeof tap);
    }
} watcher;

extern "C" cudaError_t write_in_plugin(int tap) { return cudaMemcpyToSymbol(TAPS, &tap, sizeof tap); }
#else
void launch_in_other_file(int bin, cudaStream_t stream) { store_in_other_file<<<1, 1, 0, stream>>>(bin); }
#endif
