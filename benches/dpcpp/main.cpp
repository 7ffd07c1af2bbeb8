// The library beside DPC++'s own runtime and plain OpenCL, in one process on one driver. The sides
// take turns, each round in a new context, and every value is checked. usage: dpcpp [ROUNDS]
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <map>
#include <numeric>
#include <random>

#include "sides.hpp"

constexpr size_t batch_size = 64, batches_in_round = 100;

// Microseconds by row, for a side and for the plain calls that took turns with it.
struct samples {
    std::map<std::string, std::vector<double>> own, plain;
};

template <class Work> void time_into(std::vector<double>& times, Work work) {
    auto start = std::chrono::steady_clock::now();
    work();
    auto taken = std::chrono::steady_clock::now() - start;
    times.push_back(std::chrono::duration<double, std::micro>(taken).count());
}

static void require(bool is_right, const char* what) {
    if (!is_right) throw std::runtime_error(std::string("a wrong value after ") + what);
}

static batch draw(std::mt19937_64& random) {
    std::vector<size_t> indices(global_count);
    std::iota(indices.begin(), indices.end(), 0);
    std::shuffle(indices.begin(), indices.end(), random);
    indices.resize(batch_size);
    batch drawn{indices, std::vector<uint64_t>(batch_size)};
    std::generate(drawn.values.begin(), drawn.values.end(), std::ref(random));
    return drawn;
}

// A call for each copy, and one wait for all. `enqueue` takes an index, and where its event goes.
template <class Event, class Enqueue>
void time_copies(std::vector<double>& times, cl_command_queue queue, bool needs_events,
                 Enqueue enqueue) {
    time_into(times, [&] {
        Event events[batch_size];
        for (size_t at = 0; at < batch_size; ++at)
            enqueue(at, needs_events ? &events[at] : nullptr);
        tiny::check_cl(clFinish(queue));
    });
}

struct plain_event {
    cl_event native = nullptr;
    ~plain_event() {
        if (native) clReleaseEvent(native);
    }
};

// Each side reads what the other has written.
template <class Side> void time_single_copies(Side& side, std::mt19937_64& random, samples& times) {
    for (size_t count = 0; count < batches_in_round; ++count) {
        bool needs_events = count % 2 == 0;
        std::string suffix = needs_events ? ", with events" : ", no events";
        batch first = draw(random), second = draw(random), result = first;
        const dg_global* handles[batch_size];
        uint64_t addresses[batch_size];
        for (size_t at = 0; at < batch_size; ++at) {
            handles[at] = side.find(first.indices[at]);
            dg::check(dg_global_address(side.work.get(), handles[at], &addresses[at]));
        }
        auto time_plain = [&](bool is_write, batch& values) {
            auto& row = times.plain[(is_write ? "64 single writes" : "64 single reads") + suffix];
            time_copies<plain_event>(
                row, side.queue, needs_events, [&](size_t at, plain_event* done) {
                    void *device = reinterpret_cast<void*>(addresses[at]),
                         *host = &values.values[at];
                    tiny::check_cl(side.table.copy(side.queue, false, is_write ? device : host,
                                                   is_write ? host : device, 8, 0, nullptr,
                                                   done ? &done->native : nullptr));
                });
        };
        auto time_own = [&](bool is_write, batch& values) {
            auto& row = times.own[(is_write ? "64 single writes" : "64 single reads") + suffix];
            time_copies<dg::event>(row, side.queue, needs_events, [&](size_t at, dg::event* done) {
                if (is_write)
                    dg::write_after(side.work, {}, handles[at], 0, &values.values[at], 8, done);
                else dg::read_after(side.work, {}, handles[at], 0, &values.values[at], 8, done);
            });
        };
        // The first to run finds the caches cold, so the sides take turns at that.
        for (bool is_own_write : {count / 2 % 2 == 0, count / 2 % 2 != 0}) {
            batch& written = is_own_write ? first : second;
            is_own_write ? time_own(true, written) : time_plain(true, written);
            is_own_write ? time_plain(false, result) : time_own(false, result);
            require(result.values == written.values, "single copies");
        }
    }
}

template <class Side> void run_round(bool in_order, unsigned seed, samples& times) {
    std::mt19937_64 random(seed);
    std::vector<uint64_t> expected(global_count);
    std::iota(expected.begin(), expected.end(), first_value);
    auto expected_sum = [&] { return std::reduce(expected.begin(), expected.end()); };

    Side side(in_order);
    time_into(times.own["first launch, 1,000 globals"], [&] { side.first_launch(); });
    require(*side.sum == expected_sum(), "the first launch");
    for (size_t count = 0; count < batches_in_round; ++count) {
        batch writes = draw(random), reads = draw(random);
        time_into(times.own["write 64 globals, launch"], [&] { side.write_and_launch(writes); });
        for (size_t at = 0; at < batch_size; ++at) expected[writes.indices[at]] = writes.values[at];
        require(*side.sum == expected_sum(), "a write");

        time_into(times.own["read 64 globals"], [&] { side.read(reads); });
        for (size_t at = 0; at < batch_size; ++at)
            require(reads.values[at] == expected[reads.indices[at]], "a read");
    }
    sycl::free(side.sum, side.runtime->context);
    time_into(times.own["teardown, 1,000 globals"], [&] { side.teardown(); });
    if constexpr (!std::is_same_v<Side, with_dpcpp>) {
        // In an attachment of their own, so that the timed teardown does not pay for the plain copies.
        side.attach();
        time_single_copies(side, random, times);
        side.teardown();
    }
}

static double median(std::vector<double> times) {
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
}

static void compare(bool in_order, int rounds) {
    samples theirs, ours, callbacks;
    for (int round = 0; round < rounds; ++round) {
        // With several rounds, the first is a warm-up.
        if (round == 1) theirs = ours = callbacks = {};
        run_round<with_dpcpp>(in_order, round, theirs);
        run_round<with_library<false>>(in_order, round, ours);
        run_round<with_library<true>>(in_order, round, callbacks);
    }
    for (auto [backend, times] : {std::pair{"opencl", &ours}, {"callbacks", &callbacks}}) {
        for (const auto& [row, own] : times->own) {
            double baseline = median(times->plain.count(row) ? times->plain[row] : theirs.own[row]);
            std::printf("%-13s %-10s %-30s %13.1f %10.1f %7.2fx\n",
                        in_order ? "in order" : "out of order", backend, row.c_str(), baseline,
                        median(own), baseline / median(own));
        }
    }
}

int main(int count, char** arguments) try {
    int rounds = count > 1 ? std::atoi(arguments[1]) : 8;
    if (rounds < 1) throw std::runtime_error("the number of rounds must be at least 1");
    std::printf("%-13s %-10s %-30s %13s %10s %8s\n", "queue", "back end", "work", "baseline (us)",
                "ours (us)", "ratio");
    compare(true, rounds);
    compare(false, rounds);
} catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
}
