// The event-based calls, on a driver that runs only the work that a wait depends on.
#include "lazy_runtime.hpp"

enum Table { WITH_BARRIERS, REQUIRED, FULL, STAGED };

struct Fixture {
    Module module = new_module();
    Runtime runtime;
    Queue& native;
    dg::queue queue;
    dg::image image;
    // Stands for a user event that is not set. Teardown runs it.
    Event unrelated = native.submit(nullptr);
    bool has_barriers;

    Fixture(Table kind, bool in_order)
        : native(runtime.new_queue(in_order)), has_barriers(in_order || kind == WITH_BARRIERS) {
        dg_backend table =
            kind == WITH_BARRIERS ? runtime.required() : runtime.with_wait_lists(kind != REQUIRED);
        table.flags |= kind == STAGED ? DG_BACKEND_HOST_COPIES_BLOCK : 0;
        image = runtime.attach(table).adopt(&module, MANIFEST);
        queue = runtime.adopt(native);
    }

    Event launch(std::vector<void*> wait_list, int amount) {
        dg::prepared ready(queue, image, wait_list);
        Event work =
            native.submit([=] { *reinterpret_cast<int*>(module.at("counter_slot")) += amount; });
        for (void* each : wait_list) work->after.push_back(as_event(each));
        return work;
    }
    int read(dg::wait_list after, const dg_global* global = counter.get(), size_t index = 0) {
        int value = -1;
        dg::event done;
        dg::read_after(queue, after, global, index * sizeof value, &value, sizeof value, &done);
        done.wait();
        return value;
    }
    void check_no_barrier() {
        CHECK(has_barriers || (!unrelated->done && native.barriers.empty()));
    }
};

static void first_launch_follows_initialisation_and_wait_list(Fixture& fixture) {
    Event first = fixture.launch({}, 1);
    Event second = fixture.launch({&first}, 1);
    CHECK(fixture.read({&second}) == 42 && fixture.read({}, zeros.get(), 4999) == 0);
    std::vector<void*> wait_list{&second};
    dg::prepared(fixture.queue, fixture.image, wait_list).end();
    CHECK(wait_list == std::vector<void*>{&second});
    fixture.check_no_barrier();
}

static void write_reads_its_source_after_its_wait_list(Fixture& fixture) {
    int source = 1;
    Event producer = fixture.native.submit([&] { source = 5; });
    dg::event done;
    dg::write_after(fixture.queue, {&producer}, counter.get(), 0, &source, sizeof source, &done);
    // An empty copy passes its wait list on.
    dg::write_after(fixture.queue, {done.native()}, counter.get(), 0, nullptr, 0, &done);
    Event added = fixture.launch({done.native()}, 2);
    CHECK(fixture.read({&added}) == 7);
    fixture.check_no_barrier();
}

static void initialisation_does_not_wait_for_the_wait_list(Fixture& fixture) {
    static const int source = 5;
    dg::write_after(fixture.queue, {&fixture.unrelated}, counter.get(), 0, &source, sizeof source);
    dg_write_item item = {zeros.get(), 0, &source, sizeof source};
    dg::write_batch_after(fixture.queue, {&fixture.unrelated}, {item});
    if (fixture.has_barriers) return;
    CHECK(fixture.read({}) == 40 && fixture.read({}, zeros.get()) == 0);
    fixture.check_no_barrier();
}

static void batches_follow_their_wait_lists(Fixture& fixture) {
    // The second round has the scatter, which the first requests.
    for (int round = 0; round < 2; round++) {
        int values[] = {round, 2, 3}, results[3] = {}, late = 0;
        Event added = fixture.launch({}, 100);
        dg::event written = dg::write_batch_after(fixture.queue, {&added},
                                                  {counter.from(values[0]),
                                                   {zeros.get(), 0, &values[1], 4},
                                                   {zeros.get(), 400, &values[2], 4}});
        values[0] = -1;
        dg::event done;
        dg::read_batch_after(fixture.queue, {written.native()},
                             {counter.into(results[0]),
                              {zeros.get(), 0, &results[1], 4},
                              {zeros.get(), 400, &results[2], 4}},
                             &done);
        CHECK(results[1] == 0);
        done.wait();
        CHECK(results[0] == round && results[1] == 2 && results[2] == 3);
        added = fixture.launch({}, 10);
        dg::read_batch_after(fixture.queue, {&added}, {counter.into(late)});
        CHECK(late == round + 10);
    }
    fixture.check_no_barrier();
}

static void large_batches_arrive(Fixture& fixture) {
    constexpr size_t LENGTH = 700'001;
    std::vector<int> source(LENGTH, 3), result(LENGTH);
    dg_declaration declaration{};
    declaration.name = "large";
    declaration.initial = source.data();
    dg::device_global<int[LENGTH]> large(declaration);
    source[1] = 4;
    dg::event written = dg::write_batch_after(fixture.queue, {},
                                              {{large.get(), 0, source.data(), 4 * (LENGTH - 1)}});
    source[1] = 0;
    dg::read_batch_after(fixture.queue, {written.native()},
                         {{large.get(), 0, result.data(), 4 * LENGTH}});
    CHECK(result[1] == 4 && result.back() == 3);
    fixture.check_no_barrier();
}

static void copy_records_only_the_event_that_is_requested(Fixture& fixture) {
    static int value = 0;
    fixture.read({});
    fixture.read({});
    auto count_events = [&] {
        return fixture.runtime.calls["own event"] + fixture.runtime.calls["record"];
    };
    int before = count_events();
    dg::read_after(fixture.queue, {}, counter.get(), 0, &value, sizeof value);
    CHECK(count_events() == before);
    fixture.read({});
    CHECK(count_events() == before + 1);
}

static void queue_ordered_call_follows_event_based_initialisation(Fixture& fixture) {
    fixture.launch({}, 0);
    {
        dg::prepared ready(fixture.queue, fixture.image);
        fixture.native
            .submit(
                [&] { CHECK(*reinterpret_cast<int*>(fixture.module.at("counter_slot")) == 40); })
            ->run();
    }
}

static void exclusive_use_is_ordered_with_copies(Fixture& fixture, bool needs_event,
                                                 bool releases_queue) {
    static const int first = 1, second = 2;
    dg::queue other = fixture.runtime.adopt(fixture.runtime.new_queue(true));
    dg::event done;
    fixture.read({});
    dg::write_after(fixture.queue, {}, counter.get(), 0, &first, sizeof first,
                    needs_event ? &done : nullptr);
    if (releases_queue) fixture.queue = fixture.runtime.adopt(fixture.native);
    int seen = 0;
    {
        dg::exclusive section(other, {counter.get()});
        OK(dg_read_async(other.get(), counter.get(), 0, &seen, sizeof seen, nullptr));
        counter.write(other, second);
    }
    CHECK(fixture.read({}) == second && seen == first);
}

static void each_callback_of_a_first_launch_fails_in_turn(Table kind) {
    for (int position = 0;; position++) {
        Fixture fixture(kind, false);
        Event added;
        fixture.runtime.fail_in = position;
        dg_status status = dg::guarded([&] { added = fixture.launch({}, 1); });
        bool has_failed = std::exchange(fixture.runtime.fail_in, -1) < 0;
        if (status != DG_OK) added = fixture.launch({}, 1);
        CHECK(fixture.read({&added}) == 41);
        fixture.check_no_barrier();
        if (!has_failed) return CHECK(position > 3);
    }
}

int main() {
    for (Table kind : {WITH_BARRIERS, REQUIRED, FULL, STAGED}) {
        for (bool in_order : {false, true}) {
            auto run = [&](auto test, auto... arguments) {
                Fixture fixture(kind, in_order);
                test(fixture, arguments...);
            };
            run(first_launch_follows_initialisation_and_wait_list);
            run(write_reads_its_source_after_its_wait_list);
            run(initialisation_does_not_wait_for_the_wait_list);
            run(batches_follow_their_wait_lists);
            if (!in_order) run(large_batches_arrive);
            if (kind != WITH_BARRIERS || in_order)
                run(copy_records_only_the_event_that_is_requested);
            run(queue_ordered_call_follows_event_based_initialisation);
            for (bool needs_event : {false, true})
                for (bool releases_queue : {false, true})
                    run(exclusive_use_is_ordered_with_copies, needs_event, releases_queue);
        }
        each_callback_of_a_first_launch_fails_in_turn(kind);
    }
}
