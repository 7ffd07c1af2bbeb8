/* A host context of two devices with a registry of its own, two globals and an image, for C. */
#ifndef FIXTURE_H
#define FIXTURE_H

#include "check.h"

static dg_registry* registry;
static dg_context* context;
static dg_queue* queue;
static dg_global* counter; /* an int, 40 */
static dg_global* table;   /* four ints, 1 to 4 */
static dg_image* image;    /* adds to `counter` */

static inline void run_case(void (*body)(void)) {
    OK(dg_registry_create(&registry));
    counter = declare(registry, "counter", sizeof(int), &(int){40});
    table = declare(registry, "table", 4 * sizeof(int), (int[]){1, 2, 3, 4});
    OK(dg_host_attach(registry, 2, &context));
    OK(dg_queue_create(context, 0, &queue));
    OK(load_adder(context, "counter", &image));
    body();
    dg_status ended = dg_context_teardown(context);
    CHECK(ended == DG_OK || ended == DG_DEVICE_FAULT);
    dg_report left = report_of(context);
    CHECK(left.blocks + left.modules + left.events_in_use + left.queues_in_use == 0);
    /* Parents first, because any order is allowed. */
    dg_registry_release(registry);
    dg_context_release(context);
    dg_queue_release(queue);
    dg_image_release(image);
    dg_global_release(counter);
    dg_global_release(table);
}

static inline dg_status do_nothing(void* user) {
    (void)user;
    return DG_OK;
}

static inline void count_call(void* calls) { ++*(int*)calls; }

#endif
