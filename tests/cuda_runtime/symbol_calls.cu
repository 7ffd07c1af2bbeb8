// Prints the results of good and bad symbol calls, which must not depend on PLAIN.
#include <cstdio>
#include <thread>
#include <vector>

#include "globals.cuh"
#ifdef PLAIN
#include "other_file.cu"
#endif

#define PRINT(CALL) print_status(#CALL, CALL)

__device__ int OWN = 5;
__global__ void store(int bin) { store_taps(bin); }
__global__ void read_step() { BINS[0] = physics::STEP.first + 10 * physics::STEP.second + sizeof(TAPS) + OWN; }
__global__ void spin(long long cycle_count) {
    for (long long start = clock64(); clock64() - start < cycle_count;) {
    }
}

static void print_status(const char* call, cudaError_t status) {
    std::printf("%s: %s, last %s\n", call, cudaGetErrorName(status), cudaGetErrorName(cudaGetLastError()));
}

static void print_state(const char* label) {
    int count = -1, taps[4] = {};
    unsigned bins[8] = {};
    PRINT(cudaDeviceSynchronize());
    cudaMemcpyFromSymbol(&count, COUNT, sizeof count);
    cudaMemcpyFromSymbol(bins, BINS, sizeof BINS);
    cudaMemcpyFromSymbol(taps, TAPS, sizeof TAPS);
    std::printf("%s: COUNT %d, BINS", label, count);
    for (unsigned bin : bins) std::printf(" %u", bin);
    std::printf(", TAPS %d %d %d %d\n", taps[0], taps[1], taps[2], taps[3]);
}

static void launch_both(cudaStream_t stream) {
    store<<<1, 1, 0, stream>>>(1);
    launch_in_other_file(2, stream);
}

// `symbol` has at least four ints.
template <class T> static void run_copies(T& symbol, cudaStream_t stream) {
    int values[4] = {5, 6, 7, 8}, *device, *pinned;
    size_t size = 0;
    cudaMalloc(&device, sizeof values);
    cudaMallocHost(&pinned, sizeof values);
    PRINT(cudaGetSymbolSize(&size, symbol));
    PRINT(cudaMemcpyToSymbol(symbol, values, 8, 4));
    PRINT(cudaMemcpyFromSymbol(device, symbol, 12, 4, cudaMemcpyDeviceToDevice));
    PRINT(cudaMemcpyToSymbol(symbol, device, 8, 0, cudaMemcpyDeviceToDevice));
    PRINT(cudaMemcpyToSymbol(symbol, values + 3, 4, 12, cudaMemcpyDefault));
    cudaDeviceSynchronize();
    PRINT(cudaMemcpyFromSymbolAsync(pinned, symbol, 16, 0, cudaMemcpyDefault, stream));
    PRINT(cudaMemcpyToSymbolAsync(symbol, pinned + 1, 12, 0, cudaMemcpyHostToDevice, stream));
    launch_both(stream);
    print_state("copies");
    std::printf("size %zu, read %d %d %d %d\n", size, pinned[0], pinned[1], pinned[2], pinned[3]);

    PRINT(cudaMemcpyToSymbol(symbol, values, 4, size - 3));
    PRINT(cudaMemcpyToSymbol(symbol, values, size + 1));
    PRINT(cudaMemcpyToSymbol(symbol, values, 0, size + 8));
    PRINT(cudaMemcpyToSymbol(symbol, nullptr, 4));
    PRINT(cudaMemcpyToSymbol(symbol, values, 4, 0, cudaMemcpyDeviceToHost));
    PRINT(cudaMemcpyToSymbol(symbol, values, 4, size, cudaMemcpyHostToHost));
    PRINT(cudaMemcpyToSymbol(symbol, values, 0, 0, cudaMemcpyHostToHost));
    PRINT(cudaMemcpyToSymbolAsync(symbol, values, 4, 0, cudaMemcpyKind(7), stream));
    PRINT(cudaMemcpyFromSymbol(values, symbol, 4, size));
    PRINT(cudaMemcpyFromSymbol(nullptr, symbol, 4));
    PRINT(cudaMemcpyFromSymbol(values, symbol, 4, 0, cudaMemcpyHostToDevice));
    PRINT(cudaMemcpyFromSymbolAsync(values, symbol, 4, 0, cudaMemcpyHostToHost, stream));
    print_state("refused copies");
    cudaFree(device);
    cudaFreeHost(pinned);
}

static void run_other_symbols() {
    int value = 9, on_host = 0, *address = nullptr;
    Pair pair = {};
    PRINT(cudaMemcpyFromSymbol(&pair, UNUSED, sizeof pair));
    PRINT(cudaMemcpyToSymbol(UNUSED_TAP, &value, sizeof value));
    PRINT(cudaMemcpyFromSymbol(&on_host, UNUSED_TAP, sizeof on_host));
    std::printf("unused: %d %g %d\n", pair.first, pair.second, on_host);
    PRINT(cudaMemcpyToSymbol(physics::STEP, &pair, sizeof pair));
    PRINT(cudaMemcpyToSymbol(OWN, &value, sizeof value));
    PRINT(cudaMemcpyToSymbol(on_host, &value, sizeof value));
    PRINT(cudaGetSymbolAddress((void**)&address, on_host));
    PRINT(cudaGetSymbolAddress((void**)&address, COUNT));
    PRINT(cudaMemcpy(address, &value, sizeof value, cudaMemcpyHostToDevice));
    cudaLaunchConfig_t config = {};
    config.gridDim = config.blockDim = 1;
    PRINT(cudaLaunchKernelEx(&config, read_step));
    PRINT(cudaLaunchKernelEx(&config, store, 3));
    print_state("other symbols");
}

// A write on the default stream waits for that stream's kernel, and on the legacy one for others too.
static void run_default_stream() {
    int *pinned, count = 0;
    cudaMallocHost(&pinned, sizeof(int));
    *pinned = 2;
    spin<<<1, 1>>>(20000000);
    launch_both(0);
    PRINT(cudaMemcpyToSymbolAsync(TAPS, pinned, sizeof(int)));
    PRINT(cudaMemcpyFromSymbol(&count, COUNT, sizeof count));
    std::printf("count %d\n", count);
    print_state("default stream");
    cudaFreeHost(pinned);
}

// A captured copy reads its source at each replay.
static void run_graph(cudaStream_t stream) {
    int* pinned;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    cudaMallocHost(&pinned, 3 * sizeof(int));
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    PRINT(cudaMemcpyToSymbolAsync(TAPS, pinned, 4, 0, cudaMemcpyHostToDevice, stream));
    PRINT(cudaMemcpyToSymbolAsync(BINS, pinned, 4, 20, cudaMemcpyHostToDevice, stream));
    launch_both(stream);
    PRINT(cudaMemcpyFromSymbolAsync(pinned + 1, COUNT, 4, 0, cudaMemcpyDeviceToHost, stream));
    PRINT(cudaMemcpyFromSymbolAsync(pinned + 2, TAPS, 4, 0, cudaMemcpyDeviceToHost, stream));
    PRINT(cudaStreamEndCapture(stream, &graph));
    cudaGraphInstantiate(&executable, graph, 0);
    for (pinned[0] = 1; pinned[0] <= 3; ++pinned[0]) {
        cudaGraphLaunch(executable, stream);
        print_state("replay");
        std::printf("read %d %d\n", pinned[1], pinned[2]);
    }
    cudaGraphExecDestroy(executable);
    cudaGraphDestroy(graph);

    for (bool is_constant : {false, true}) {
        cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal);
        PRINT(is_constant ? cudaMemcpyToSymbol(TAPS, pinned, 4) : cudaMemcpyToSymbol(COUNT, pinned, 4));
        PRINT(cudaStreamEndCapture(cudaStreamPerThread, &graph));
    }
    print_state("blocking copies in a capture");
    cudaFreeHost(pinned);
}

static void run_threads() {
    std::vector<std::thread> threads;
    for (int index = 0; index < 4; ++index) {
        threads.emplace_back([index] {
            for (int tap = 0; tap <= 50 + index; ++tap) {
                int digit = tap % 10;
                cudaMemcpyToSymbol(TAPS, &digit, sizeof digit, 4 * index);
            }
            cudaStreamSynchronize(0);
        });
    }
    for (auto& thread : threads) thread.join();
    launch_both(0);
    print_state("threads");
}

int main() {
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
#ifdef PLAIN
    cudaError_t status = cudaFree(nullptr);
#else
    cudaError_t status = dg::cuda::attach();
#endif
    if (status != cudaSuccess) return std::printf("attach: %s\n", cudaGetErrorName(status)), 3;
    cudaStream_t stream;
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    launch_both(stream);
    print_state("initial values");
    run_copies(TAPS, stream);
    run_copies(BINS, stream);
    run_other_symbols();
    run_default_stream();
    run_graph(stream);
    run_threads();
    cudaStreamDestroy(stream);

    // No attach: the first symbol call does it.
    PRINT(cudaDeviceReset());
    print_state("reset");
    launch_both(0);
    print_state("launch after reset");
}
