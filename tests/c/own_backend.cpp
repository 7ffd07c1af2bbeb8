// A runtime that brings its own back end.
#include <thread>

#include "lazy_runtime.hpp"

static void launch(const dg::queue& queue, Queue& native, const dg::image& image, Module& module) {
    dg::prepared ready(queue, image);
    enqueue_add(native, module, 1);
}

static void launches_follow_initialisation_on_any_queue(bool full, bool in_order) {
    Module first = new_module(), second = new_module();
    Runtime runtime;
    auto& context = runtime.attach(full ? runtime.everything() : runtime.required());
    Queue &native_a = runtime.new_queue(in_order), &native_b = runtime.new_queue(in_order);
    dg::queue a = runtime.adopt(native_a), b = runtime.adopt(native_b);
    dg::image one = context.adopt(&first, MANIFEST), two = context.adopt(&second, MANIFEST);

    // The initialisation is left waiting on queue A.
    dg::prepared(a, one).end();
    CHECK(first["counter_slot"] == 0);
    launch(b, native_b, one, first);
    launch(b, native_b, two, second);
    CHECK(counter.read(b) == 42 && runtime.calls["allocate"] <= 2);

    counter.write(a, 1);
    counter.write(a, 2);
    launch(a, native_a, two, second);
    CHECK(counter.read(a) == 3);
    static int read[5000];
    zeros.read_into(a, read);
    for (int value : read) CHECK(value == 0);
    CHECK(read_int(a.get(), two.variable("own").get(), 0) == 3);
    FAILS(DG_NOT_FOUND, dg::guarded([&] { one.variable("absent"); }));

    // Teardown must run this before it frees the memory.
    launch(b, native_b, one, first);
    context.teardown();
    CHECK(native_b.all.empty() || native_b.all.back()->done);
}

static void each_callback_of_a_first_use_fails_in_turn(bool full) {
    for (int position = 0;; position++) {
        Module module = new_module();
        Runtime runtime;
        auto& context = runtime.attach(full ? runtime.everything() : runtime.required());
        Queue& native = runtime.new_queue(false);
        dg::queue queue = runtime.adopt(native);
        dg::image image = context.adopt(&module, MANIFEST);
        runtime.fail_in = position;
        dg_status status = dg::guarded([&] { launch(queue, native, image, module); });
        if (std::exchange(runtime.fail_in, -1) >= 0) {
            CHECK(status == DG_OK && position > 3);
            return;
        }
        if (status != DG_OK) {
            CHECK(status == DG_DRIVER && dg_error_driver_code() == -5);
            SAID("a bad day");
            launch(queue, native, image, module);
        }
        CHECK(counter.read(queue) == 41);
    }
}

static void handles_outlive_the_runtime_and_its_address_is_reused() {
    Module module = new_module();
    std::optional<Runtime> in_one_place;
    for (int round = 0; round < 2; round++) {
        Runtime& runtime = in_one_place.emplace();
        dg_backend table = runtime.required();
        auto& context = runtime.attach(table);
        auto twice = dg::make<dg::context>(dg_backend_attach, dg_registry_default(), &table);
        dg::queue queue = runtime.adopt(runtime.new_queue(true));
        dg::queue second = twice.adopt_queue(&runtime.new_queue(true));
        dg::image image = context.adopt(&module, MANIFEST);
        dg::event written;
        CHECK(counter.read(queue) == 40);
        counter.write(queue, 7, &written);
        CHECK(counter.read(second.after(written)) == 7);
        FAILS(DG_UNSUPPORTED, dg::guarded([&] { context.create_queue(); }));

        in_one_place.reset();
        CHECK(written.is_complete());
        FAILS(DG_TORN_DOWN, dg::guarded([&] { counter.read(queue); }));
        FAILS(DG_TORN_DOWN, dg_prepare_begin(queue.get(), image.get(), nullptr));
    }
}

static void a_forgotten_context_gets_no_call() {
    Runtime runtime;
    auto& context = runtime.attach(runtime.required());
    dg::queue queue = runtime.adopt(runtime.new_queue(true));
    auto held = std::make_shared<int>();
    context.on_teardown([held](const dg::context&) { CHECK(false); });
    counter.address(queue);
    runtime.queues.back().marker()->run();
    // The driver's events die with its context, unseen.
    report_of(context.get());
    runtime.calls.clear();
    OK(dg_context_forget(context.get()));
    FAILS(DG_CONTEXT_LOST, dg::guarded([&] { counter.read(queue); }));
    queue = {};
    runtime.globals.reset();
    CHECK(runtime.calls.empty() && held.use_count() == 1 && runtime.allocations.size() == 1);
    free(at(runtime.allocations.extract(runtime.allocations.begin()).key()));
}

static void optional_callbacks_are_used() {
    Runtime runtime, peer;
    auto& context = runtime.attach(runtime.everything());
    dg::queue queue = context.create_queue();
    dg::queue peer_queue = peer.attach(peer.everything()).create_queue();
    dg_image_global listed[] = {LISTED[0]};
    dg_manifest manifest = {listed, 1, nullptr, 0, 0, 0};
    dg::image image = context.load("counter_slot", 12, &manifest);
    dg_declaration pinned{};
    pinned.name = "pinned";
    pinned.placement = DG_PLACEMENT_PINNED_HOST;
    dg::device_global<int> on_host(pinned);
    OK(dg_context_make_ready(context.get()));
    CHECK(*reinterpret_cast<int*>(on_host.address(queue)) == 0);
    int pinned_blocks = 0;
    for (auto [address, placement] : runtime.allocations)
        pinned_blocks += placement == DG_PLACEMENT_PINNED_HOST;
    CHECK(pinned_blocks == 1);

    dg::kernel add = image.kernel("add");
    FAILS(DG_NOT_FOUND, dg::guarded([&] { image.kernel("absent"); }));
    add.launch(queue, {{1, 2, 3}, {4, 5, 6}, 7, 0}, 2, counter);
    OK(dg_copy_between(peer_queue.get(), queue.get(), counter.get(), nullptr));
    CHECK(counter.read(peer_queue) == 42);

    int values[] = {1, 2, 3, 4}, read[7];
    dg_write_item apart[4];
    for (size_t i = 0; i < 4; i++) apart[i] = {zeros.get(), 8 * i, &values[i], sizeof(int)};
    OK(dg_write_batch(queue.get(), apart, 2, nullptr));
    OK(dg_write_batch(queue.get(), apart + 1, 3, nullptr));
    zeros.read_at(queue, 0, read, 7);
    CHECK(read[0] == 1 && read[1] == 0 && read[2] == 2 && read[4] == 3 && read[6] == 4);

    runtime.calls["switch"] = 0;
    auto many_calls = [](void* on) {
        return dg::guarded([&] {
            for (int i = 0; i < 3; i++) counter.write(*static_cast<dg::queue*>(on), i);
        });
    };
    OK(dg_context_scope(context.get(), many_calls, &queue));
    CHECK(runtime.calls["switch"] == 1 && current == nullptr);

    context.teardown();
    CHECK(peer.calls["copy_peer"] == 1 && runtime.queues.empty());
    for (const char* name : {"synchronize", "create_event", "zero", "load_scatter", "scatter",
                             "scatter on device", "unload"})
        check_that(runtime.calls[name] > 0, name, __FILE__, __LINE__);
}

static void manifests_find_the_slots_of_the_cuda_header() {
    const char ptx[] = ".version 8.0\n.target sm_75\n.address_size 64\n"
                       ".const .align 8 .u64 unlisted_dg_slot[2] = {0, 0xD602000000000004};\n";
    dg_image_global named = {"unlisted", nullptr, 0, DG_GLOBAL_CUH};
    for (dg_manifest manifest :
         {dg_manifest{&named, 1, nullptr, 0, 0, 0}, {nullptr, 0, ptx, sizeof ptx, 0, 0}}) {
        uint64_t slot_and_descriptor[] = {0, 0xD602000000000004};
        Runtime runtime;
        dg_backend table = runtime.everything();
        table.symbol = [](void*, void* module, size_t, const char* name, uint64_t* address,
                          size_t* size) {
            *address = reinterpret_cast<uintptr_t>(module), *size = 16;
            return strcmp(name, "unlisted_dg_slot") ? DG_NOT_FOUND : DG_OK;
        };
        auto& context = runtime.attach(table);
        dg::queue queue = context.create_queue();
        dg::image strict = context.adopt(slot_and_descriptor, manifest);
        FAILS(DG_UNDECLARED, dg_prepare_begin(queue.get(), strict.get(), nullptr));
        strict.unload();

        manifest.flags = DG_MANIFEST_ALLOW_UNDECLARED;
        dg::image lenient = context.adopt(slot_and_descriptor, manifest);
        dg::event pending;
        OK(dg_prepare_begin(queue.get(), lenient.get(), pending.put()));
        OK(dg_prepare_end(queue.get()));
        pending.wait();
        CHECK(*reinterpret_cast<int*>(slot_and_descriptor[0]) == 0);
        CHECK(report_of(context.get()).instance_bytes == 4);
    }
}

static void large_copies_arrive_whatever_the_driver_promises(bool full, uint32_t flags) {
    constexpr size_t LENGTH = 100'001;
    dg::device_global<int[LENGTH]> large("large");
    std::vector<int> source(LENGTH, 1), early(LENGTH), late(LENGTH);
    Runtime runtime;
    dg_backend table = full ? runtime.everything() : runtime.required();
    table.flags |= flags;
    runtime.attach(table);
    dg::queue queue = runtime.adopt(runtime.new_queue(false));
    large.write_at(queue, 0, source.data(), LENGTH);
    source.assign(LENGTH, 2);
    OK(dg_read_async(queue.get(), large.get(), 0, early.data(), sizeof(int[LENGTH]), nullptr));
    OK(dg_write_async(queue.get(), large.get(), 0, source.data(), sizeof(int[LENGTH]), nullptr));
    CHECK(early.back() == 0);
    large.read_at(queue, 0, late.data(), LENGTH);
    CHECK(early == std::vector<int>(LENGTH, 1) && late == source);
}

static void teardown_by_a_destructor_survives_a_failing_callback() {
    for (int position = 0; position < 8; position++) {
        Runtime runtime;
        runtime.attach(runtime.required());
        dg::queue queue = runtime.adopt(runtime.new_queue(true));
        counter.write(queue, 1);
        runtime.fail_in = position;
        runtime.globals.reset();
        CHECK(runtime.allocations.empty() && runtime.events == 0);
    }
}

static void tables_without_an_identity_are_separate_contexts() {
    Runtime first, second;
    std::vector<dg::queue> queues;
    for (Runtime* runtime : {&first, &second}) {
        dg_backend table = runtime->required();
        table.identity = 0;
        runtime->attach(table);
        queues.push_back(runtime->adopt(runtime->new_queue(true)));
    }
    counter.write(queues[0], 1);
    CHECK(counter.read(queues[1]) == 40 && counter.read(queues[0]) == 1);
    CHECK(first.allocations.size() == 1 && second.allocations.size() == 1);
}

static void attachment_tears_down_while_its_thread_holds_a_section(bool is_exclusive, bool is_own) {
    Module module = new_module();
    Runtime ending, other;
    int value_in_hook = 0;
    ending.attach(ending.required());
    other.attach(other.required());
    dg::queue own_queue = ending.adopt(ending.new_queue(true));
    ending.globals->on_teardown([&](const dg::context&) { value_in_hook = counter.read(own_queue); });
    counter.write(own_queue, 7);

    Runtime& holder = is_own ? ending : other;
    dg::queue queue = holder.adopt(holder.new_queue(true));
    dg::image image = holder.globals->adopt(&module, MANIFEST);
    const dg_global* global = counter.get();
    OK(is_exclusive ? dg_exclusive_begin(queue.get(), &global, 1)
                    : dg_prepare_begin(queue.get(), image.get(), nullptr));
    ending.globals.reset();
    CHECK(value_in_hook == 7 && ending.allocations.empty() && ending.events == 0);
    FAILS(is_own ? DG_INVALID_ARGUMENT : DG_OK,
          (is_exclusive ? dg_exclusive_end : dg_prepare_end)(queue.get()));
}

static void attachment_tears_down_inside_the_work_of_a_lease() {
    handle_counts counts{};
    Runtime ending, other;
    ending.attach(ending.required());
    counter.read(ending.adopt(ending.new_queue(true)));
    dg_handle_kind kind{&counts, create_handle, bind_handle, destroy_handle, sizeof kind};
    const dg_context* context = other.attach(other.required()).get();
    auto cache = dg::make<dg::cache>(dg_context_cache, context, &counts, &kind, 1);
    dg::lease lease(cache, other.adopt(other.new_queue(true)));
    auto detach = [](void* runtime) { return static_cast<Runtime*>(runtime)->globals.reset(), DG_OK; };
    OK(dg_lease_run(lease.get(), detach, &ending));
    CHECK(ending.allocations.empty());
}

static void section_outlives_the_release_of_its_queue_on_another_thread() {
    Module module = new_module();
    Runtime runtime;
    dg::image image = runtime.attach(runtime.required()).adopt(&module, MANIFEST);
    Queue& native = runtime.new_queue(true);
    dg::queue queue = runtime.adopt(native);
    {
        dg::exclusive section(queue, {counter.get()});
        dg::prepared ready(queue, image);
        std::thread([&] { queue = {}; }).join();
        enqueue_add(native, module, 2);
        ready.end();
        section.end();
    }
    CHECK(counter.read(runtime.adopt(runtime.new_queue(true))) == 42);
}

static void an_incomplete_table_is_refused_by_name() {
    Runtime runtime;
    dg_context* context = nullptr;
#define REFUSED(field, value, text)                                                        \
    {                                                                                      \
        dg_backend table = runtime.everything();                                           \
        table.field = value;                                                               \
        FAILS(DG_INVALID_ARGUMENT, dg_backend_attach(dg_registry_default(), &table, &context)); \
        SAID(text);                                                                        \
    }
#define NEEDED(field) REFUSED(field, nullptr, "`" #field "`")
    NEEDED(name) NEEDED(allocate) NEEDED(deallocate) NEEDED(copy) NEEDED(record) NEEDED(wait)
    NEEDED(is_complete) NEEDED(block_on) NEEDED(destroy_event) NEEDED(symbol)
    NEEDED(leave) NEEDED(destroy_queue) NEEDED(unload) NEEDED(launch)
    REFUSED(name, "cuda", "built-in") REFUSED(devices, 0, "device")
    REFUSED(identity, 0, "identity")
    REFUSED(submit_copy, runtime.with_wait_lists(false).submit_copy, "submit_zero")
    REFUSED(alignment, 3, "alignment") REFUSED(flags, 4, "flags")
    CHECK(!context && runtime.calls.empty());

    // A table from a header with fewer optional callbacks.
    dg_backend older = runtime.everything();
    older.struct_size = offsetof(dg_backend, create_queue);
    FAILS(DG_UNSUPPORTED, dg_context_reserve_queues(runtime.attach(older).get(), 0, 1));
}

static void a_failed_attach_leaves_nothing_behind() {
    Runtime runtime;
    dg_backend broken = runtime.everything();
    broken.enter = [](void*, bool*, void**) { return dg_status{DG_DRIVER}; };
    FAILS(DG_DRIVER, dg::guarded([&] { runtime.attach(broken); }));
    CHECK(counter.read(runtime.attach(runtime.everything()).create_queue()) == 40);
}

int main() {
    for (bool full : {false, true}) {
        launches_follow_initialisation_on_any_queue(full, true);
        launches_follow_initialisation_on_any_queue(full, false);
        each_callback_of_a_first_use_fails_in_turn(full);
        large_copies_arrive_whatever_the_driver_promises(full, 0);
        large_copies_arrive_whatever_the_driver_promises(full, DG_BACKEND_HOST_COPIES_BLOCK);
    }
    handles_outlive_the_runtime_and_its_address_is_reused();
    a_forgotten_context_gets_no_call();
    tables_without_an_identity_are_separate_contexts();
    for (bool is_exclusive : {false, true})
        for (bool is_own : {false, true})
            attachment_tears_down_while_its_thread_holds_a_section(is_exclusive, is_own);
    attachment_tears_down_inside_the_work_of_a_lease();
    section_outlives_the_release_of_its_queue_on_another_thread();
    optional_callbacks_are_used();
    manifests_find_the_slots_of_the_cuda_header();
    teardown_by_a_destructor_survives_a_failing_callback();
    an_incomplete_table_is_refused_by_name();
    a_failed_attach_leaves_nothing_behind();
}
