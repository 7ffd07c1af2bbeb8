// Times the C interface beside the CUDA runtime's calls on __device__ variables.
//
// A sample is the mean of many repeats, up to the end of the stream's work. The two sides take
// turns, the medians of their samples are printed, and every value is checked.
#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <device_global.hpp>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "globals.h"

#define DECLARE(name) __device__ Value name;
ALL(DECLARE)
CONSUME(consume)

namespace {

const char PTX[] =
#include "ours.ptx.inc"
    ;
#define NAME(name) #name,
const char* const NAMES[] = {ALL(NAME)};
#define SYMBOL(name) &name,
const void* const SYMBOLS[] = {ALL(SYMBOL)};

constexpr int GLOBALS = 64, SAMPLES = 21;

void require(bool holds, const char* what) {
    if (!holds) throw std::runtime_error(what);
}

void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Asks through the runtime, so that the build needs no libcuda.
CUcontext current_context() {
    void* get_current = nullptr;
    CUcontext context = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", &get_current, 12000, 0, nullptr));
    require(get_current && !((CUresult(*)(CUcontext*))get_current)(&context), "no CUDA context");
    return context;
}

// What both sides have: the globals' expected values, and the kernel's total.
struct Side {
    std::array<Value, GLOBALS> values{}, read{}, addresses{};
    Value next = 1, expected_total = 0, *total = nullptr;
    cudaStream_t stream = nullptr;

    Side() {
        check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        check(cudaMalloc(&total, sizeof *total));
        check(cudaMemsetAsync(total, 0, sizeof *total, stream));
    }

    // Gives the set new values, and the global that the launch is to consume.
    int advance(const std::vector<int>& set, int repeat) {
        for (int index : set) values[index] = next++;
        int chosen = set[repeat % set.size()];
        expected_total += values[chosen];
        return chosen;
    }

    Value peek(const void* address) {
        Value value = 0;
        check(cudaStreamSynchronize(stream));
        check(cudaMemcpy(&value, address, sizeof value, cudaMemcpyDeviceToHost));
        return value;
    }
};

struct Runtime : Side {
    void write(const std::vector<int>& set, int repeat) {
        int chosen = advance(set, repeat);
        for (int index : set)
            check(cudaMemcpyToSymbolAsync(SYMBOLS[index], &values[index], sizeof(Value), 0,
                                          cudaMemcpyHostToDevice, stream));
        void* arguments[] = {&chosen, &total};
        check(cudaLaunchKernel((const void*)consume, 1, 1, arguments, 0, stream));
    }
    void fetch(const std::vector<int>& set) {
        for (int index : set) check(cudaMemcpyFromSymbol(&read[index], SYMBOLS[index], sizeof(Value)));
    }
    void resolve(const std::vector<int>& set) {
        for (int index : set) {
            void* address = nullptr;
            check(cudaGetSymbolAddress(&address, SYMBOLS[index]));
            addresses[index] = Value(address);
        }
    }
};

struct Ours : Side {
    dg::attachment context{dg::make<dg::context>(dg_cuda_attach, dg_registry_default(), current_context())};
    dg::queue queue = context.adopt_queue(stream);
    std::array<dg::global, GLOBALS> globals;
    dg::kernel kernel;

    Ours() {
        for (int index = 0; index < GLOBALS; index++) {
            dg_declaration declaration{NAMES[index], sizeof(Value), nullptr, SYMBOLS[index]};
            dg::check(dg_register(dg_registry_default(), &declaration, globals[index].put()));
        }
        kernel = context.load(PTX, sizeof PTX).kernel("consume");
        dg::check(dg_context_make_ready(context.get()));
    }
    void write(const std::vector<int>& set, int repeat) {
        int chosen = advance(set, repeat);
        dg_write_item items[GLOBALS], *item = items;
        for (int index : set) *item++ = {globals[index].get(), 0, &values[index], sizeof(Value)};
        dg::check(dg_write_batch(queue.get(), items, set.size(), nullptr));
        kernel.launch(queue, {{1, 1, 1}, {1, 1, 1}, 0}, chosen, total);
    }
    void fetch(const std::vector<int>& set) {
        dg_read_item items[GLOBALS], *item = items;
        for (int index : set) *item++ = {globals[index].get(), 0, &read[index], sizeof(Value)};
        dg::check(dg_read_batch(queue.get(), items, set.size()));
    }
    // By host address, as the runtime does it; a handle is faster still.
    void resolve(const std::vector<int>& set) {
        for (int index : set) {
            uint64_t address = 0;
            dg::check(dg_resolve_host_address(queue.get(), SYMBOLS[index], &address));
            addresses[index] = address;
        }
    }
};

// `work` and `verify` take either side. The first sample of each only warms it up.
template <class Work, class Verify>
void row(const std::string& id, Ours& ours, Runtime& runtime, int repeats, Work work, Verify verify) {
    std::vector<double> times[2];
    auto sample = [&](auto& side, std::vector<double>& into) {
        side.read = side.addresses = {};
        auto start = std::chrono::steady_clock::now();
        for (int repeat = 0; repeat < repeats; repeat++) work(side, repeat);
        check(cudaStreamSynchronize(side.stream));
        std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
        into.push_back(taken.count() / repeats);
        verify(side);
    };
    for (int round = 0; round <= SAMPLES; round++) {
        if (round % 2) sample(ours, times[0]);
        sample(runtime, times[1]);
        if (round % 2 == 0) sample(ours, times[0]);
    }
    for (auto& samples : times) std::sort(samples.begin() + 1, samples.end());
    double our_median = times[0][1 + SAMPLES / 2], their_median = times[1][1 + SAMPLES / 2];
    std::printf("%s\t%.0f\t%.0f\t%.2f\n", id.c_str(), our_median, their_median,
                their_median / our_median);
}

void run() {
    Runtime runtime;
    Ours ours;
    cudaDeviceProp device;
    check(cudaGetDeviceProperties(&device, 0));
    std::fprintf(stderr, "%s, CUDA runtime %d\n", device.name, CUDART_VERSION);
    std::printf("id\tours_ns\truntime_ns\tratio\n");

    std::vector<int> shuffled(GLOBALS);
    std::iota(shuffled.begin(), shuffled.end(), 0);
    std::shuffle(shuffled.begin(), shuffled.end(), std::mt19937(1));
    for (int count : {1, 8, 64}) {
        std::vector<int> set(shuffled.begin(), shuffled.begin() + count);
        std::string suffix = "-" + std::to_string(count);
        row("write" + suffix, ours, runtime, 200,
            [&](auto& side, int repeat) { side.write(set, repeat); },
            [&](Side& side) {
                require(side.peek(side.total) == side.expected_total, "a launch missed its write");
            });
        row("read" + suffix, ours, runtime, 50, [&](auto& side, int) { side.fetch(set); },
            [&](Side& side) {
                for (int index : set) require(side.read[index] == side.values[index], "a wrong read");
            });
        row("address" + suffix, ours, runtime, 12800 / count,
            [&](auto& side, int) { side.resolve(set); },
            [&](Side& side) {
                for (int index : set)
                    require(side.peek((void*)side.addresses[index]) == side.values[index],
                            "a wrong address");
            });
    }
    ours.context.teardown();
}

}  // namespace

int main() {
    try {
        run();
    } catch (const std::exception& failure) {
        std::fprintf(stderr, "cuda_runtime: %s\n", failure.what());
        return 1;
    }
}
