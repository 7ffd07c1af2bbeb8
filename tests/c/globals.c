/* Registration, images, launches and copies, on the host back end. */
#define _POSIX_C_SOURCE 200809L
#include <semaphore.h>

#include "fixture.h"

static void modules_share_a_value_and_devices_do_not(void) {
    dg_image* later;
    dg_queue* other;
    OK(launch_add(queue, image, 1));
    OK(load_adder(context, "counter", &later));
    OK(launch_add(queue, later, 1));
    CHECK(read_int(queue, counter, 0) == 42);
    OK(dg_queue_create(context, 1, &other));
    CHECK(read_int(other, counter, 0) == 40);
    OK(dg_copy_between(other, queue, counter, NULL));
    CHECK(read_int(other, counter, 0) == 42);
    dg_queue_release(other);
    dg_image_release(later);
}

static void halves_come_in_either_order_and_must_agree(void) {
    dg_image *early, *wrong = NULL;
    int initial = 7;
    OK(load_adder(context, "late", &early));
    FAILS(DG_UNDECLARED, launch_add(queue, early, 1));
    SAID("\"late\"");
    dg_global* late = declare(registry, "late", sizeof initial, &initial);
    initial = 0;
    OK(launch_add(queue, early, 1));
    CHECK(read_int(queue, late, 0) == 8);
    FAILS(DG_MISMATCH, load_adder(context, "table", &wrong));
    CHECK(wrong == NULL);
    FAILS(DG_DUPLICATE, dg_register(registry, &(dg_declaration){.name = "late", .size = 4}, NULL));

    FAILS(DG_IN_USE, dg_unregister(registry, late));
    OK(dg_image_unload(early));
    FAILS(DG_UNLOADED, launch_add(queue, early, 1));
    OK(dg_unregister(registry, late));
    FAILS(DG_UNREGISTERED, dg_read(queue, late, 0, &initial, sizeof initial));
    dg_image_release(early);
    dg_global_release(late);
}

static void every_look_up_gives_one_address(void) {
    static char key;
    dg_global* found[3];
    uint64_t first, again;
    const char* name;
    size_t length, size;
    dg_declaration keyed = {.name = "keyed", .size = 3, .host_address = &key, .alignment = 4096};
    OK(dg_register(registry, &keyed, NULL));
    OK(dg_resolve(queue, "keyed", &first));
    CHECK(first % 4096 == 0);
    OK(dg_resolve_host_address(queue, &key, &again));
    CHECK(again == first);
    OK(dg_registry_find(registry, "keyed", &found[0]));
    OK(dg_registry_find_address(registry, &key, &found[1]));
    OK(dg_context_find(context, "keyed", &found[2]));
    for (size_t i = 0; i < COUNT(found); i++) {
        OK(dg_global_get_or_allocate(queue, found[i], &again));
        OK(dg_global_name(found[i], &name, &length));
        OK(dg_global_size(found[i], &size));
        CHECK(again == first && size == 3 && length == 5 && !memcmp(name, "keyed", 5));
        dg_global_release(found[i]);
    }
    FAILS(DG_NOT_FOUND, dg_registry_find(dg_registry_default(), "keyed", &found[0]));
}

static void host_access_is_enforced(void) {
    for (dg_access access = 0; access <= DG_ACCESS_NONE; access++) {
        dg_global* global;
        int value = 0;
        dg_declaration declared = {.name = "guarded", .size = sizeof value, .access = access};
        OK(dg_register(registry, &declared, &global));
        int both = access == DG_ACCESS_READ_WRITE;
        FAILS(both || access == DG_ACCESS_READ ? DG_OK : DG_ACCESS_DENIED,
              dg_read(queue, global, 0, &value, sizeof value));
        FAILS(both || access == DG_ACCESS_WRITE ? DG_OK : DG_ACCESS_DENIED,
              dg_write(queue, global, 0, &value, sizeof value, NULL));
        OK(dg_unregister(registry, global));
        dg_global_release(global);
    }
}

static void private_variables_stay_apart(void) {
    dg_image* images[2];
    dg_global* variable;
    uint64_t address;
    for (int i = 0; i < 2; i++) {
        dg_host_global x = {"x", sizeof(int), &(int){i + 1}};
        OK(dg_host_load(context, &x, 1, NULL, 0, &images[i]));
    }
    FAILS(DG_AMBIGUOUS, dg_context_find(context, "x", &variable));
    for (int i = 0; i < 2; i++) {
        OK(dg_image_variable(images[i], "x", &variable));
        dg_image_release(images[i]);
        CHECK(read_int(queue, variable, 0) == i + 1);
        FAILS(DG_IMAGE_SCOPE, dg_global_get_or_allocate(queue, variable, &address));
        dg_global_release(variable);
    }
}

static void copies_reach_the_right_bytes(void) {
    int got[4], last = 0;
    uint64_t address;
    OK(dg_copy(queue, table, 4, table, 0, 12, NULL));
    OK(dg_read(queue, table, 0, got, sizeof got));
    CHECK(!memcmp(got, (int[]){1, 1, 2, 3}, sizeof got));

    OK(dg_global_address(queue, counter, &address));
    OK(dg_write_from_device(queue, table, 0, address, 4, NULL));
    OK(dg_read_to_device(queue, table, 12, address, 4, NULL));
    CHECK(read_int(queue, table, 0) == 40 && read_int(queue, counter, 0) == 3);

    OK(dg_write_blocking(queue, table, 4, &(int){5}, 4));
    dg_write_item writes[] = {
        {table, 8, (int[]){6, 7}, 8}, {counter, 0, &(int){9}, 4}, {table, 12, &(int){8}, 4}};
    OK(dg_write_batch(queue, writes, COUNT(writes), NULL));
    dg_write_item refused[] = {{counter, 0, &(int){0}, 4}, {table, 16, &(int){0}, 4}};
    FAILS(DG_OUT_OF_BOUNDS, dg_write_batch(queue, refused, COUNT(refused), NULL));
    dg_read_item reads[] = {{counter, 0, &last, 4}, {table, 0, got, sizeof got}};
    OK(dg_read_batch(queue, reads, COUNT(reads)));
    CHECK(last == 9 && !memcmp(got, (int[]){40, 5, 6, 8}, sizeof got));
    dg_read_item backwards[] = {{table, 0, got + 1, 4}, {table, 4, got, 4}, {table, 0, got, 0}};
    OK(dg_read_batch(queue, backwards, COUNT(backwards)));
    CHECK(got[0] == 5 && got[1] == 40);
}

static dg_status stall(void* gate, const dg_host_run* run) {
    (void)run;
    return sem_wait(gate) ? DG_DRIVER : DG_OK;
}

static dg_status fault(void* user, const dg_host_run* run) {
    (void)user, (void)run;
    return dg_fail(DG_DRIVER, 0, "a bad instruction");
}

static dg_image* launch_body(dg_host_kernel body) {
    dg_image* module;
    dg_kernel* kernel;
    OK(dg_host_load(context, NULL, 0, &body, 1, &module));
    OK(dg_image_kernel(module, body.name, &kernel));
    OK(dg_launch(queue, kernel, &ONCE, NULL, 0));
    dg_kernel_release(kernel);
    return module;
}

static void nothing_waits_for_a_stalled_queue(void) {
    sem_t gate;
    dg_queue* other;
    dg_event *init, *read;
    uint64_t address;
    bool complete;
    int before = 0, source = 41, kept = 50;
    sem_init(&gate, 0, 0);
    OK(dg_queue_create(context, 0, &other));
    dg_image* module = launch_body((dg_host_kernel){"stall", stall, &gate});

    OK(dg_global_init_event(queue, counter, &init));
    CHECK(init == NULL);
    OK(dg_global_get_or_allocate(queue, counter, &address));
    OK(dg_global_init_event(queue, counter, &init));
    OK(dg_write(queue, counter, 0, &source, sizeof source, NULL));
    source = 0;
    OK(dg_read_async(queue, counter, 0, &before, sizeof before, &read));
    OK(dg_queue_after(other, &read, 1));
    OK(dg_write_async(other, counter, 0, &kept, sizeof kept, NULL));
    OK(dg_event_is_complete(init, &complete));
    CHECK(!complete && before == 0);

    sem_post(&gate);
    OK(dg_event_wait(read));
    CHECK(before == 41 && read_int(other, counter, 0) == 50);
    OK(dg_context_teardown(context));
    OK(dg_event_is_complete(init, &complete));
    CHECK(complete);
    dg_event_release(init);
    dg_event_release(read);
    dg_image_release(module);
    dg_queue_release(other);
}

static void the_first_fault_survives(void) {
    dg_image* module = launch_body((dg_host_kernel){"fault", fault, NULL});
    FAILS(DG_DEVICE_FAULT, dg_queue_synchronize(queue));
    FAILS(DG_DEVICE_FAULT, dg_write(queue, counter, 0, &(int){1}, 4, NULL));
    SAID("a bad instruction");
    dg_image_release(module);
}

static void removed_resources_start_afresh(void) {
    OK(launch_add(queue, image, 5));
    OK(dg_write(queue, table, 0, &(int){9}, 4, NULL));
    OK(dg_global_remove_associated_resources(context, counter));
    OK(launch_add(queue, image, 1));
    CHECK(read_int(queue, counter, 0) == 41 && read_int(queue, table, 0) == 9);
    OK(dg_context_remove_associated_resources(context));
    CHECK(report_of(context).instances == 0 && read_int(queue, table, 0) == 1);
}

int main(void) {
    run_case(modules_share_a_value_and_devices_do_not);
    run_case(halves_come_in_either_order_and_must_agree);
    run_case(every_look_up_gives_one_address);
    run_case(host_access_is_enforced);
    run_case(private_variables_stay_apart);
    run_case(copies_reach_the_right_bytes);
    run_case(nothing_waits_for_a_stalled_queue);
    run_case(the_first_fault_survives);
    run_case(removed_resources_start_afresh);
}
