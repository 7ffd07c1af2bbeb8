/* Null pointers, bad sizes and unknown values, for every function. */
#include "fixture.h"

#define BAD(...) FAILS(DG_INVALID_ARGUMENT, __VA_ARGS__)
#define TOO_MANY(...) FAILS(DG_LIMIT_EXCEEDED, __VA_ARGS__)

/* Calls a function once for each pointer marked with P(), with that one null and the rest good. */
static int target, seen;
static int is_target(void) { return seen++ == target; }
#define P(pointer) (is_target() ? NULL : (pointer))
#define P0(address) (is_target() ? 0 : (address))
#define NULLS(...)                         \
    target = 0;                            \
    do {                                   \
        seen = 0;                          \
        dg_fail(DG_OK, 0, "");             \
        BAD(__VA_ARGS__);                  \
        SAID("` is null");                 \
    } while (++target < seen)

/* Outputs, which no failed call may touch. */
static dg_context* new_context;
static dg_global* new_global;
static dg_queue* new_queue;
static dg_event* new_event;
static dg_image* new_image;
static dg_kernel* new_kernel;
static dg_cache* new_cache;
static void* native;
static uint64_t address;
static size_t size;
static int value;

static void functions_without_a_status(void) {
    CHECK(strchr(dg_version(), '.'));
    CHECK(!strcmp(dg_status_name(-1), "an unknown status"));
    CHECK(!strcmp(dg_status_name(DG_PANICKED), "DG_PANICKED"));
    CHECK(dg_fail(DG_DRIVER, 3, NULL) == DG_DRIVER && dg_error_driver_code() == 3);
    CHECK(!strcmp(dg_error_message(), "a callback failed"));
    dg_registry_release(NULL);
    dg_global_release(NULL);
    dg_context_release(NULL);
    dg_queue_release(NULL);
    dg_event_release(NULL);
    dg_image_release(NULL);
    dg_kernel_release(NULL);
    dg_cache_release(NULL);
    dg_lease_release(NULL);
    dg_registry_release((dg_registry*)dg_registry_default());
    FAILS(DG_NOT_FOUND, dg_registry_find(dg_registry_default(), "counter", &new_global));
}

static void registration(void) {
    static char long_name[5000];
    const char* name;
    memset(long_name, 'n', sizeof long_name - 1);
#define REGISTER(...) dg_register(registry, &(dg_declaration){__VA_ARGS__}, &new_global)
    NULLS(dg_registry_create(P(&registry)));
    NULLS(dg_register(P(registry), P(&(dg_declaration){.name = "g"}), &new_global));
    BAD(REGISTER(.size = 4));
    BAD(REGISTER(.name = ""));
    BAD(REGISTER(.name = "\xff"));
    BAD(REGISTER(.name = "g", .alignment = 3));
    BAD(REGISTER(.name = "g", .placement = 3));
    BAD(REGISTER(.name = "g", .access = 4));
    BAD(REGISTER(.name = "g", .struct_size = sizeof(dg_declaration) + 8));
    SAID("struct_size");
    BAD(REGISTER(.name = "g", .flags = 8));
    BAD(REGISTER(.name = "g", .size = 4, .initial = &value, .flags = DG_DECLARE_IMAGE_SCOPE));
    TOO_MANY(REGISTER(.name = "g", .alignment = 8192));
    TOO_MANY(REGISTER(.name = "g", .size = SIZE_MAX, .initial = &value));
    TOO_MANY(REGISTER(.name = long_name));
    FAILS(DG_NOT_FOUND, dg_resolve(queue, long_name + 1000, &address));
    SAID("nnn...nnn");
    SAID("holds it");

    NULLS(dg_unregister(P(registry), P(table)));
    FAILS(DG_WRONG_CONTEXT, dg_unregister(dg_registry_default(), table));
    NULLS(dg_registry_find(P(registry), P("table"), P(&new_global)));
    NULLS(dg_registry_find_address(P(registry), P(&value), P(&new_global)));
    NULLS(dg_context_find(P(context), P("table"), P(&new_global)));
    NULLS(dg_global_name(P(table), P(&name), P(&size)));
    NULLS(dg_global_size(P(table), P(&size)));
    NULLS(dg_global_address(P(queue), P(table), P(&address)));
    NULLS(dg_global_get_or_allocate(P(queue), P(table), P(&address)));
    NULLS(dg_global_init_event(P(queue), P(table), P(&new_event)));
    NULLS(dg_global_remove_associated_resources(P(context), P(table)));
    NULLS(dg_resolve(P(queue), P("table"), P(&address)));
    NULLS(dg_resolve_host_address(P(queue), P(&value), P(&address)));
    CHECK(report_of(context).instances == 0);
}

static dg_status idle_hook(void* user, const dg_context* lent) {
    (void)lent;
    return do_nothing(user);
}

static void contexts(void) {
    dg_report report;
    char text[8];
    int cleanups = 0;
    NULLS(dg_host_attach(P(registry), 1, P(&new_context)));
    BAD(dg_host_attach(registry, 0, &new_context));
    TOO_MANY(dg_host_attach(registry, SIZE_MAX, &new_context));
    NULLS(dg_cuda_attach(P(registry), P(&value), P(&new_context)));
    NULLS(dg_backend_attach(P(registry), P(&(dg_backend){0}), P(&new_context)));
    size_t struct_sizes[] = {0, 8, sizeof(dg_backend) - 1, sizeof(dg_backend) + 8, SIZE_MAX};
    for (size_t i = 0; i < COUNT(struct_sizes); i++) {
        BAD(dg_backend_attach(registry, &(dg_backend){.struct_size = struct_sizes[i]}, &new_context));
        SAID("struct_size");
    }
    NULLS(dg_context_clone(P(context), P(&new_context)));
    NULLS(dg_context_device_count(P(context), P(&size)));
    NULLS(dg_context_scope(P(context), P(do_nothing), NULL));
    NULLS(dg_context_reserve_queues(P(context), 0, 1));
    BAD(dg_context_reserve_queues(context, 2, 1));
    TOO_MANY(dg_context_reserve_queues(context, 0, SIZE_MAX));
    NULLS(dg_context_reserve_events(P(context), 1));
    TOO_MANY(dg_context_reserve_events(context, SIZE_MAX));
    NULLS(dg_context_make_ready(P(context)));
    NULLS(dg_context_report(P(context), P(&report)));
    NULLS(dg_context_report_text(P(context), P(text), sizeof text, &size));
    BAD(dg_context_report_text(context, text, SIZE_MAX, &size));
    OK(dg_context_report_text(context, NULL, 0, NULL));
    NULLS(dg_context_remove_associated_resources(P(context)));
    NULLS(dg_context_on_teardown(P(context), P(idle_hook), count_call, &cleanups, &address));
    CHECK(cleanups == 2);
    NULLS(dg_context_remove_hook(P(context), 1, NULL));
    NULLS(dg_context_teardown(P(context)));
    NULLS(dg_context_detach(P(context)));
    NULLS(dg_context_forget(P(context)));
}

static void queues_and_events(void) {
    dg_event* event;
    bool complete;
    OK(dg_queue_record(queue, &event));
    NULLS(dg_queue_create(P(context), 0, P(&new_queue)));
    BAD(dg_queue_create(context, SIZE_MAX, &new_queue));
    NULLS(dg_queue_adopt(P(context), &value, 0, 0, P(&new_queue)));
    BAD(dg_queue_adopt(context, &value, 2, 0, &new_queue));
    BAD(dg_queue_adopt(context, &value, 0, 2, &new_queue));
    NULLS(dg_queue_native(P(queue), P(&native)));
    NULLS(dg_queue_after(P(queue), P(&event), 1));
    NULLS(dg_queue_after(queue, (dg_event*[]){event, P(event)}, 2));
    BAD(dg_queue_after(queue, &event, SIZE_MAX / 8));
    OK(dg_queue_after(queue, NULL, 0));
    NULLS(dg_queue_record(P(queue), P(&new_event)));
    NULLS(dg_queue_synchronize(P(queue)));
    NULLS(dg_event_is_complete(P(event), P(&complete)));
    NULLS(dg_event_wait(P(event)));
    NULLS(dg_event_native(P(event), P(&native)));
    dg_event_release(event);
}

static dg_status careless_kernel(void* user, const dg_host_run* run) {
    uint64_t at;
    OK(dg_host_run_global(run, "counter", &at));
    NULLS(dg_host_run_argument(P(run), 0, P(&value), sizeof value));
    BAD(dg_host_run_argument(run, 1, &value, sizeof value));
    BAD(dg_host_run_argument(run, 0, &value, SIZE_MAX));
    NULLS(dg_host_run_global(P(run), P("counter"), P(&address)));
    NULLS(dg_host_run_read(P(run), at, P(&value), sizeof value));
    NULLS(dg_host_run_write(P(run), at, P(&value), sizeof value));
    BAD(dg_host_run_read(run, at, &value, SIZE_MAX));
    BAD(dg_host_run_write(run, at, &value, SIZE_MAX));
    CHECK(dg_host_run_read(run, UINT64_MAX, &value, sizeof value) != DG_OK);
    count_call(user);
    return DG_OK;
}

static void images_and_launches(void) {
    int runs = 0;
    dg_image* careless;
    dg_kernel* kernel;
    dg_host_global global = {"counter", sizeof(int), NULL};
    dg_host_kernel body = {"careless", careless_kernel, &runs};
    dg_argument argument = {DG_ARGUMENT_VALUE, &runs, sizeof runs};
#define ADOPT(...) dg_image_adopt(context, &value, &(dg_manifest){__VA_ARGS__}, &new_image)
#define LAUNCH(...) dg_launch(queue, kernel, &ONCE, &(dg_argument){__VA_ARGS__}, 1)
    NULLS(dg_image_load(P(context), P("code"), 4, NULL, P(&new_image)));
    TOO_MANY(dg_image_load(context, "code", SIZE_MAX, NULL, &new_image));
    FAILS(DG_MALFORMED_IMAGE, dg_image_load(context, "\177ELF", 4, NULL, &new_image));
    NULLS(dg_image_adopt(P(context), P(&value), P(&(dg_manifest){0}), P(&new_image)));
    BAD(ADOPT(.count = 1));
    BAD(ADOPT(.struct_size = 8));
    BAD(ADOPT(.code_size = 1));
    BAD(ADOPT(.flags = 2));
    BAD(ADOPT(.globals = &(dg_image_global){0}, .count = 1));
    BAD(ADOPT(.globals = &(dg_image_global){.name = "g", .kind = 4}, .count = 1));
    TOO_MANY(ADOPT(.globals = &(dg_image_global){0}, .count = SIZE_MAX));
    TOO_MANY(ADOPT(.code = "code", .code_size = SIZE_MAX));
    NULLS(dg_image_variable(P(image), P("x"), P(&new_global)));
    NULLS(dg_image_native(P(image), P(&native)));
    NULLS(dg_image_unload(P(image)));
    NULLS(dg_image_kernel(P(image), P("add"), P(&new_kernel)));
    FAILS(DG_NOT_FOUND, dg_image_kernel(image, "absent", &new_kernel));

    NULLS(dg_host_load(P(context), P(&global), 1, P(&body), 1, P(&new_image)));
    BAD(dg_host_load(context, &(dg_host_global){0}, 1, NULL, 0, &new_image));
    BAD(dg_host_load(context, NULL, 0, &(dg_host_kernel){.name = "k"}, 1, &new_image));
    BAD(dg_host_load(context, NULL, 0, &body, SIZE_MAX, &new_image));
    TOO_MANY(dg_host_load(context, &global, SIZE_MAX, NULL, 0, &new_image));
    TOO_MANY(dg_host_load(context, &(dg_host_global){"g", SIZE_MAX, NULL}, 1, NULL, 0, &new_image));
    TOO_MANY(dg_host_load(context, &(dg_host_global){"g", SIZE_MAX, ""}, 1, NULL, 0, &new_image));

    OK(dg_host_load(context, &global, 1, &body, 1, &careless));
    OK(dg_image_kernel(careless, "careless", &kernel));
    NULLS(dg_kernel_native(P(kernel), P(&native)));
    NULLS(dg_launch(P(queue), P(kernel), P(&ONCE), P(&argument), 1));
    BAD(dg_launch(queue, kernel, &ONCE, &argument, SIZE_MAX));
    BAD(dg_launch(queue, kernel, &(dg_launch_config){.struct_size = 8}, &argument, 1));
    BAD(LAUNCH(DG_ARGUMENT_VALUE, NULL, 4));
    BAD(LAUNCH(DG_ARGUMENT_VALUE, &value, 0));
    BAD(LAUNCH(DG_ARGUMENT_VALUE, &value, SIZE_MAX));
    BAD(LAUNCH(DG_ARGUMENT_GLOBAL, NULL, 0));
    BAD(LAUNCH(3, &value, 4));
    OK(LAUNCH(DG_ARGUMENT_VALUE, &value, 4));
    OK(dg_queue_synchronize(queue));
    CHECK(runs == 1);
    dg_kernel_release(kernel);
    dg_image_release(careless);
}

static void sections(void) {
    const dg_global* globals[] = {counter};
    NULLS(dg_prepare_begin(P(queue), P(image), &new_event));
    NULLS(dg_prepare_end(P(queue)));
    NULLS(dg_exclusive_begin(P(queue), P(globals), 1));
    NULLS(dg_exclusive_begin(queue, (const dg_global*[]){counter, P(table)}, 2));
    BAD(dg_exclusive_begin(queue, globals, SIZE_MAX));
    NULLS(dg_exclusive_end(P(queue)));
}

static void copies(void) {
    uint64_t at;
    dg_event** e = &new_event;
    dg_write_item write = {table, 0, &value, 4};
    dg_read_item read = {table, 0, &value, 4};
    OK(dg_global_address(queue, counter, &at));
    NULLS(dg_write(P(queue), P(table), 0, P(&value), 4, e));
    NULLS(dg_write_blocking(P(queue), P(table), 0, P(&value), 4));
    NULLS(dg_write_async(P(queue), P(table), 0, P(&value), 4, e));
    NULLS(dg_write_from_device(P(queue), P(table), 0, P0(at), 4, e));
    NULLS(dg_read(P(queue), P(table), 0, P(&value), 4));
    NULLS(dg_read_async(P(queue), P(table), 0, P(&value), 4, e));
    NULLS(dg_read_to_device(P(queue), P(table), 0, P0(at), 4, e));
    NULLS(dg_copy(P(queue), P(table), 0, P(counter), 0, 4, e));
    NULLS(dg_copy_between(P(queue), P(queue), P(table), e));
    NULLS(dg_write_batch(P(queue), P(&write), 1, e));
    NULLS(dg_write_batch(queue, &(dg_write_item){P(table), 0, P(&value), 4}, 1, e));
    NULLS(dg_read_batch(P(queue), P(&read), 1));
    NULLS(dg_read_batch(queue, &(dg_read_item){P(table), 0, P(&value), 4}, 1));
    BAD(dg_write_batch(queue, &write, SIZE_MAX, e));
    BAD(dg_read_batch(queue, &read, SIZE_MAX));
    BAD(dg_read_batch(queue, (dg_read_item[]){read, {counter, 0, (char*)&value + 3, 1}}, 2));
    BAD(dg_write_from_device(queue, table, 0, UINT64_MAX, 4, e));

    size_t ranges[][2] = {{0, 17}, {17, 0}, {13, 4}, {0, SIZE_MAX}, {SIZE_MAX, 2}, {2, SIZE_MAX}};
    for (size_t i = 0; i < COUNT(ranges); i++) {
        size_t offset = ranges[i][0], bytes = ranges[i][1];
#define OUTSIDE(...) FAILS(DG_OUT_OF_BOUNDS, __VA_ARGS__)
        OUTSIDE(dg_write(queue, table, offset, &value, bytes, e));
        OUTSIDE(dg_write_blocking(queue, table, offset, &value, bytes));
        OUTSIDE(dg_write_async(queue, table, offset, &value, bytes, e));
        OUTSIDE(dg_write_from_device(queue, table, offset, at, bytes, e));
        OUTSIDE(dg_read(queue, table, offset, &value, bytes));
        OUTSIDE(dg_read_async(queue, table, offset, &value, bytes, e));
        OUTSIDE(dg_read_to_device(queue, table, offset, at, bytes, e));
        OUTSIDE(dg_copy(queue, table, offset, table, 0, bytes, e));
        OUTSIDE(dg_copy(queue, table, 0, table, offset, bytes, e));
        OUTSIDE(dg_write_batch(queue, &(dg_write_item){table, offset, &value, bytes}, 1, e));
        OUTSIDE(dg_read_batch(queue, &(dg_read_item){table, offset, &value, bytes}, 1));
    }

    OK(dg_write(queue, table, 16, NULL, 0, NULL));
    OK(dg_read(queue, table, 16, NULL, 0));
    OK(dg_read_async(queue, table, 0, NULL, 0, NULL));
    OK(dg_write_batch(queue, NULL, 0, NULL));
    OK(dg_read_batch(queue, NULL, 0));
    for (int i = 0; i < 4; i++) CHECK(read_int(queue, table, i) == i + 1);
}

static void event_based_calls(void) {
    dg_event **e = &new_event, *event;
    dg_write_item write = {table, 0, &value, 4};
    dg_read_item read = {table, 0, &value, 4};
    void *list[1], *events[2];
    OK(dg_queue_record(queue, &event));
    OK(dg_event_native(event, list));
    NULLS(dg_write_after(P(queue), P(list), 1, P(table), 0, P(&value), DG_MEMORY_HOST, 4, e));
    NULLS(dg_read_after(P(queue), P(list), 1, P(table), 0, P(&value), DG_MEMORY_HOST, 4, e));
    NULLS(dg_write_batch_after(P(queue), P(list), 1, P(&write), 1, e));
    NULLS(dg_read_batch_after(P(queue), P(list), 1, P(&read), 1, e));
    NULLS(dg_prepare_begin_after(P(queue), P(list), 1, P(image), P(events), P(&size)));
    NULLS(dg_read_batch_after(queue, (void*[]){list[0], P(list[0])}, 2, &read, 1, e));
    BAD(dg_prepare_begin_after(queue, list, SIZE_MAX, image, events, &size));
    BAD(dg_write_after(queue, list, 1, table, 0, &value, DG_MEMORY_SYMBOL, 4, e));
    BAD(dg_read_batch_after(queue, list, 1, (dg_read_item[]){read, read}, 2, e));
    OUTSIDE(dg_write_after(queue, list, 1, table, SIZE_MAX, &value, DG_MEMORY_HOST, 2, e));
    OUTSIDE(dg_read_after(queue, list, 1, table, 13, &value, DG_MEMORY_DEVICE, 4, e));
    dg_event_release(event);
}

static dg_status refuse_global(void* user, const dg_global* global) {
    (void)global;
    return count_call(user), DG_EXHAUSTED;
}

static dg_status refuse_value(void* user, const char* name, const void* bytes, size_t length) {
    (void)name, (void)bytes, (void)length;
    return count_call(user), DG_EXHAUSTED;
}

static void resets_and_snapshots(void) {
    dg_snapshot *snapshot, *untouched = NULL;
    int visit_count = 0;
    dg_snapshot_release(NULL);
    NULLS(dg_registry_for_each(P(registry), P(refuse_global), &visit_count));
    NULLS(dg_reset(P(queue), table, &new_event));
    NULLS(dg_snapshot_create(queue, P(&untouched)));
    OK(dg_snapshot_create(NULL, &snapshot));
    NULLS(dg_snapshot_add(P(snapshot), P("table"), P(&value), sizeof value));
    CHECK(dg_snapshot_add(snapshot, "table", &value, SIZE_MAX) != DG_OK);
    OK(dg_snapshot_add(snapshot, "table", &value, sizeof value));
    NULLS(dg_snapshot_for_each(P(snapshot), P(refuse_value), &visit_count));
    NULLS(dg_snapshot_restore(P(queue), P(snapshot), &new_event));
    FAILS(DG_MISMATCH, dg_snapshot_restore(queue, snapshot, &new_event));
    FAILS(DG_EXHAUSTED, dg_registry_for_each(registry, refuse_global, &visit_count));
    FAILS(DG_EXHAUSTED, dg_snapshot_for_each(snapshot, refuse_value, &visit_count));
    CHECK(visit_count == 2 && !untouched && read_int(queue, table, 0) == 1);
    dg_snapshot_release(snapshot);
}

static void messages_use_c_names(void) {
    dg_global* global;
    dg_declaration declaration = {.name = "_ZN7physics4gainE", .size = 4, .access = DG_ACCESS_READ};
    OK(dg_register(registry, &declaration, &global));
    FAILS(DG_ACCESS_DENIED, dg_write(queue, global, 0, &value, 4, NULL));
    SAID("\"physics::gain\"");
    SAID("DG_ACCESS_READ");
    dg_global_release(global);
}

static void the_handle_cache(void) {
    static handle_counts counts;
    dg_handle_kind kind = {&counts, create_handle, bind_handle, destroy_handle, 0};
    dg_cache* cache;
    dg_lease lease = {0};
    NULLS(dg_context_cache(P(context), P(&counts), P(&kind), 1, P(&new_cache)));
    NULLS(dg_context_cache(
        context, &counts,
        &(dg_handle_kind){&counts, P(create_handle), P(bind_handle), P(destroy_handle), 0}, 1,
        &new_cache));
    BAD(dg_context_cache(context, &counts, &kind, 0, &new_cache));
    kind.struct_size = 8;
    BAD(dg_context_cache(context, &counts, &kind, 1, &new_cache));
    kind.struct_size = sizeof kind;
    TOO_MANY(dg_context_cache(context, &counts, &kind, SIZE_MAX, &new_cache));
    OK(dg_context_cache(context, &counts, &kind, 1, &cache));
    NULLS(dg_cache_lease(P(cache), P(queue), 0, P(&lease)));
    BAD(dg_lease_run(&lease, do_nothing, NULL));
    OK(dg_cache_lease(cache, queue, UINT64_MAX, &lease));
    NULLS(dg_lease_run(P(&lease), P(do_nothing), NULL));
    dg_lease_release(&lease);
    dg_cache_release(cache);
}

int main(void) {
    run_case(functions_without_a_status);
    run_case(registration);
    run_case(contexts);
    run_case(queues_and_events);
    run_case(images_and_launches);
    run_case(sections);
    run_case(copies);
    run_case(event_based_calls);
    run_case(resets_and_snapshots);
    run_case(messages_use_c_names);
    run_case(the_handle_cache);
    CHECK(!new_context && !new_global && !new_queue && !new_event && !new_image && !new_kernel);
    CHECK(!new_cache && !native && !address && !size && !value);
}
