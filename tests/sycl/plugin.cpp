// Built twice. PLUGIN is a namespace, which keeps the two apart.
#include "shared.hpp"

inline device_global<int> in_plugins_only{10};

namespace PLUGIN {

static device_global<int> own{100};
image_global<int> scoped{9};

static void increment(queue& on) {
    run_kernel<class Increment>(on, [] {
        in_program_and_plugins.get() += 1;
        in_plugin_kernels.get() += 1;
        in_plugins_only.get() += 1;
        own.get() += 1;
    });
}

static int double_in_image(queue& on, int value) {
    on.copy(&value, scoped).wait();
    run_kernel<class Double>(on, [] { scoped.get() *= 2; });
    return read_value(on, scoped);
}

extern "C" const plugin_functions functions = {
    increment,
    [](queue& on) { return read_value(on, own); },
    [](queue& on) { return read_value(on, in_plugins_only); },
    double_in_image,
};

}  // namespace PLUGIN
