// Device globals on an out-of-order queue, with images that are built on demand and a plugin.
// usage: sycl [opencl|callbacks|cuda]
#include <dlfcn.h>

#include <cstdio>

#include "globals.hpp"

namespace ext = tiny::ext;

device_global<int> bias{counter};  // A dynamic initialiser copies the initial value.
device_global<float[4]> weights{0.0f, 0.0f, 0.5f, 4.0f};
device_global<int, decltype(ext::properties{ext::device_image_scope})> in_image{9};
device_global<int> unused{7};

static int failure_count = 0;

static void expect(const char* what, double value, double expected) {
    std::printf("%-56s %g\n", what, value);
    if (value == expected) return;
    std::printf("  wrong: expected %g\n", expected);
    ++failure_count;
}

template <class T, class Properties>
auto read_after(tiny::queue& queue, const tiny::events& after,
                const device_global<T, Properties>& global, size_t index = 0) {
    std::remove_extent_t<T> value;
    queue.copy(global, &value, 1, index, after).wait();
    return value;
}

static void use_plugin(tiny::queue& queue, int expected) {
    void* plugin = dlopen("plugin.so", RTLD_NOW);
    if (!plugin) throw std::runtime_error(dlerror());
    auto add = reinterpret_cast<decltype(&add_step)>(dlsym(plugin, "add_step"));
    tiny::event first, second;
    add(queue, {}, first);
    add(queue, {first}, second);
    expect("after a plugin has added 100 and 200", read_after(queue, {second}, counter), expected);
    dlclose(plugin);
    expect("after it has been unloaded", read_after(queue, {}, counter), expected);
    expect("images that are still built", queue.count_programs(), 1);
}

int main(int count, char** arguments) try {
    const char* driver = count > 1 ? arguments[1] : "opencl";
    tiny::queue queue(driver);
    expect("a copy-constructed initial value", read_after(queue, {}, bias), 5);
    expect("an array's last initial element", read_after(queue, {}, weights, 3), 4);
    expect("a global that no kernel uses", read_after(queue, {}, unused), 7);
    expect("images built for those copies", queue.count_programs(), 0);
    expect("an image-scope initial value, before any kernel", read_after(queue, {}, in_image), 9);

    float weight = 3;
    int times = 2;
    tiny::event written = queue.copy(&weight, weights, 1, 1);
    tiny::event added = queue.single_task<class AddBias>({written}, [=] {
        counter.get() += times * bias * int(weights[1]);
        in_image.get() *= 2;
    });
    expect("after a write and a kernel that depends on it", read_after(queue, {added}, counter),
           35);
    expect("the image-scope global, doubled", read_after(queue, {added}, in_image), 18);

    use_plugin(queue, 335);
    use_plugin(queue, 635);

    tiny::queue second(driver);
    expect("in a second context", read_after(second, {}, counter), 5);
    return failure_count > 0;
} catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 2;
}
