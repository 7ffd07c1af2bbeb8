// A runtime with a driver layer of its own, whose context's destructor drives teardown.
#ifndef LAZY_RUNTIME_HPP
#define LAZY_RUNTIME_HPP

#include <device_global.hpp>
#include <list>
#include <optional>

#include "check.h"
#include "lazy_driver.hpp"

using lazy::Event, lazy::Module, lazy::Queue;

static const void* current;

struct Runtime {
    std::list<Queue> queues;
    std::map<uint64_t, dg_placement> allocations;
    std::map<std::string, int> calls;
    int events = 0, modules = 0;
    // The callback that fails, counted from now.
    int fail_in = -1;
    bool switches = false;
    std::optional<dg::attachment> globals;

    Runtime() = default;
    Runtime(const Runtime&) = delete;
    ~Runtime() {
        globals.reset();
        CHECK(allocations.empty() && events == 0 && modules == 0 && current == nullptr);
    }

    dg_backend required();
    dg_backend everything();
    dg_backend with_wait_lists(bool full);
    const dg::context& attach(const dg_backend& table) {
        return globals.emplace(dg::make<dg::context>(dg_backend_attach, dg_registry_default(), &table));
    }
    dg::queue adopt(Queue& queue) {
        return globals->adopt_queue(&queue, 0, queue.in_order ? 0 : DG_QUEUE_OUT_OF_ORDER);
    }
    Queue& new_queue(bool in_order) { return queues.emplace_back(Queue{in_order, {}, {}}); }
};

template <class Body> static dg_status call(void* user, const char* name, Body body) {
    Runtime& runtime = *static_cast<Runtime*>(user);
    runtime.calls[name]++;
    CHECK(!runtime.switches || current == user || !strcmp(name, "destroy_event"));
    if (runtime.fail_in-- == 0) return dg_fail(DG_DRIVER, -5, "the driver had a bad day");
    body(runtime);
    return DG_OK;
}

#define DOES(name, ...) \
    { return call(user, name, [&]([[maybe_unused]] Runtime& runtime) { __VA_ARGS__; }); }

static Queue& as_queue(void* queue) { return *static_cast<Queue*>(queue); }
static Event& as_event(void* event) { return *static_cast<Event*>(event); }
static char* at(uint64_t address) { return reinterpret_cast<char*>(address); }

static void enqueue_copy(void* queue, dg_transfer transfer) {
    CHECK(transfer.size > 0);
    CHECK(transfer.to_memory != DG_MEMORY_HOST || transfer.from_memory != DG_MEMORY_HOST);
    Event work =
        as_queue(queue).submit([=] { memcpy(at(transfer.to), at(transfer.from), transfer.size); });
    if (transfer.blocking) work->run();
}

// The kernel of every module: it adds to the int behind the slot "counter_slot".
inline void enqueue_add(Queue& queue, Module& module, int more) {
    queue.submit([&module, more] { *reinterpret_cast<int*>(module.at("counter_slot")) += more; });
}

dg_backend Runtime::required() {
    dg_backend table{};
    table.struct_size = sizeof table;
    table.name = "lazy";
    table.user = this;
    table.identity = reinterpret_cast<uintptr_t>(this);
    table.devices = 1;
    table.allocate = [](void* user, size_t, size_t size, dg_placement placement, uint64_t* address)
        DOES("allocate", *address = reinterpret_cast<uintptr_t>(memset(malloc(size), 0xAA, size));
             runtime.allocations[*address] = placement);
    table.deallocate = [](void* user, size_t, uint64_t address, dg_placement placement)
        DOES("deallocate", CHECK(runtime.allocations.at(address) == placement);
             runtime.allocations.erase(address); free(at(address)));
    table.copy = [](void* user, void* queue, const dg_transfer* transfer)
        DOES("copy", enqueue_copy(queue, *transfer));
    table.record = [](void* user, void* queue, void** event)
        DOES("record", if (!*event) *event = new Event, runtime.events++;
             as_event(*event) = as_queue(queue).marker());
    table.wait = [](void* user, void* queue, void* event)
        DOES("wait", as_queue(queue).barriers.push_back(as_event(event)));
    table.is_complete = [](void* user, void* event, bool* complete)
        DOES("is_complete", *complete = as_event(event)->done);
    table.block_on = [](void* user, void* event) DOES("block_on", as_event(event)->run());
    table.destroy_event = [](void* user, void* event)
        DOES("destroy_event", delete &as_event(event); runtime.events--);
    table.symbol = [](void* user, void* module, size_t, const char* name, uint64_t* address, size_t*) {
        Module& variables = *static_cast<Module*>(module);
        if (!variables.count(name)) return dg_status{DG_NOT_FOUND};
        DOES("symbol", *address = reinterpret_cast<uintptr_t>(&variables[name]))
    };
    return table;
}

static void scatter(const char* table, size_t pieces) {
    for (auto piece = reinterpret_cast<const dg_piece*>(table); pieces--; piece++)
        memcpy(at(piece->address), table + piece->offset, piece->size);
}

dg_backend Runtime::everything() {
    dg_backend table = required();
    switches = true;
    table.alignment = 16;
    table.scatter_min_pieces = 2;
    table.scatter_max_inline_bytes = 48;
    table.flags = DG_BACKEND_SCATTER_REACHES_SLOTS;
    table.enter = [](void* user, bool* restore, void** previous) {
        *restore = current != user;
        *previous = const_cast<void*>(std::exchange(current, user));
        static_cast<Runtime*>(user)->calls["switch"] += *restore;
        return dg_status{DG_OK};
    };
    table.leave = [](void*, void* previous) { current = previous; };
    table.synchronize = [](void* user)
        DOES("synchronize", for (Queue& queue : runtime.queues) queue.marker()->run());
    table.create_event = [](void* user, void** event)
        DOES("create_event", *event = new Event; runtime.events++);
    table.create_queue = [](void* user, size_t, void** queue)
        DOES("create_queue", *queue = &runtime.new_queue(true));
    table.destroy_queue = [](void* user, void* queue)
        DOES("destroy_queue", runtime.queues.remove_if([&](Queue& each) { return &each == queue; }));
    table.is_idle = [](void* user, void* queue, bool* idle)
        DOES("is_idle", *idle = as_queue(queue).all.empty());
    table.zero = [](void* user, void* queue, uint64_t address, size_t size)
        DOES("zero", as_queue(queue).submit([=] { memset(at(address), 0, size); }));
    table.load_scatter = [](void* user, size_t) DOES("load_scatter", );
    table.scatter = [](void* user, void* queue, size_t pieces, const dg_piece* inlined, size_t size,
                       uint64_t on_device) {
        auto bytes = reinterpret_cast<const char*>(inlined);
        std::vector<char> taken(bytes, bytes + size);
        DOES(inlined ? "scatter" : "scatter on device",
             as_queue(queue).submit([=] { scatter(inlined ? taken.data() : at(on_device), pieces); }))
    };
    table.copy_peer = [](void* user, void* queue, uint64_t source, const dg_transfer* transfer)
        DOES("copy_peer", CHECK(!reinterpret_cast<Runtime*>(source)->allocations.empty());
             enqueue_copy(queue, *transfer));
    table.load = [](void* user, const void* code, size_t size, void** module)
        DOES("load", *module = new Module{{std::string(static_cast<const char*>(code), size), 0}};
             runtime.modules++);
    table.unload = [](void* user, void* module)
        DOES("unload", delete static_cast<Module*>(module); runtime.modules--);
    table.kernel = [](void* user, void* module, const char* name, void** kernel) {
        if (strcmp(name, "add")) return dg_status{DG_NOT_FOUND};
        DOES("kernel", *kernel = module)
    };
    table.launch = [](void* user, void* queue, void* kernel, const dg_launch_config* config,
                      const dg_argument* arguments, size_t count)
        DOES("launch", CHECK(count == 2 && arguments[1].kind == DG_ARGUMENT_ADDRESS);
             CHECK(config->grid[2] == 3 && config->block[0] == 4 && config->shared_bytes == 7);
             enqueue_add(as_queue(queue), *static_cast<Module*>(kernel),
                         *static_cast<const int*>(arguments[0].value)));
    return table;
}

static Event submit(Runtime& runtime, const dg_submission* submission, std::function<void()> body) {
    Event work = as_queue(submission->queue).submit(std::move(body));
    for (size_t index = 0; index < submission->wait_count; index++)
        work->after.push_back(as_event(submission->wait_list[index]));
    if (submission->event) {
        if (!*submission->event) *submission->event = new Event, runtime.events++;
        as_event(*submission->event) = work;
        runtime.calls["own event"]++;
    }
    return work;
}

dg_backend Runtime::with_wait_lists(bool full) {
    dg_backend table = full ? everything() : required();
    table.copy = nullptr;
    table.submit_copy = [](void* user, const dg_submission* submission, const dg_transfer* transfer)
        DOES("copy", Event work = submit(runtime, submission, [copy = *transfer] {
                 memcpy(at(copy.to), at(copy.from), copy.size);
             });
             if (transfer->blocking) work->run());
    if (!full) return table;
    table.submit_zero = [](void* user, const dg_submission* submission, uint64_t address, size_t size)
        DOES("zero", submit(runtime, submission, [=] { memset(at(address), 0, size); }));
    table.submit_scatter = [](void* user, const dg_submission* submission, size_t pieces,
                              const dg_piece* inlined, size_t size, uint64_t on_device) {
        auto bytes = reinterpret_cast<const char*>(inlined);
        std::vector<char> taken(bytes, bytes + size);
        DOES("scatter", submit(runtime, submission, [=] { scatter(inlined ? taken.data() : at(on_device), pieces); }))
    };
    return table;
}

static dg::device_global<int> counter("counter", 40);
static dg::device_global<int[5000]> zeros("zeros");

static const dg_image_global LISTED[] = {{"counter", "counter_slot", sizeof(int), DG_GLOBAL_SLOT},
                                         {"zeros", nullptr, sizeof(int[5000]), DG_GLOBAL_SLOT},
                                         {"own", "own_value", 8, DG_GLOBAL_IMAGE_SCOPE}};
static const dg_manifest MANIFEST = {LISTED, COUNT(LISTED), nullptr, 0, 0, 0};

static Module new_module() { return {{"counter_slot", 0}, {"zeros", 0}, {"own_value", 3}}; }

#endif
