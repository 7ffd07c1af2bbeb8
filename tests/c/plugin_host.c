/* A program that shares the default registry with the plugin named on its command line. */
#include <dlfcn.h>

#include "check.h"

int main(int count, char** arguments) {
    CHECK(count == 2);
    const dg_registry* registry = dg_registry_default();
    dg_declaration declaration = {.name = "shared", .size = 4, .flags = DG_DECLARE_SHARED};
    dg_global *shared, *own;
    dg_context* context;
    dg_queue* queue;
    dg_image* image;
    OK(dg_register(registry, &declaration, &shared));
    OK(dg_host_attach(registry, 1, &context));
    OK(dg_queue_create(context, 0, &queue));
    OK(load_adder(context, "shared", &image));

    for (int round = 1; round <= 3; round++) {
        int (*plugin_run)(const dg_context*);
        void* plugin = dlopen(arguments[1], RTLD_NOW | RTLD_LOCAL);
        CHECK(plugin && (*(void**)&plugin_run = dlsym(plugin, "plugin_run")));
        OK(launch_add(queue, image, 1));
        OK(dg_queue_synchronize(queue));
        CHECK(plugin_run(context) == 11);
        OK(dg_registry_find(registry, "plugin_own", &own));
        CHECK(read_int(queue, own, 0) == 11);

        CHECK(!dlclose(plugin) && !dlopen(arguments[1], RTLD_NOW | RTLD_NOLOAD));
        FAILS(DG_UNREGISTERED, dg_write(queue, own, 0, &round, sizeof round, NULL));
        SAID("plugin_own");
        dg_global_release(own);
        CHECK(read_int(queue, shared, 0) == 2 * round);
        CHECK(report_of(context).instances == 1 && report_of(context).modules == 1);
    }

    OK(dg_context_teardown(context));
    dg_image_release(image);
    dg_queue_release(queue);
    dg_context_release(context);
    dg_global_release(shared);
}
