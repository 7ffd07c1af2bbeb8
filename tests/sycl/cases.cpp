// A case for each behaviour of sycl_ext_oneapi_device_global, and of programs of several files.
// usage: cases DRIVER [CASE], or cases --list
#include <dlfcn.h>

#include <cstdio>
#include <cstring>

#include "shared.hpp"

struct test_case {
    const char* name;
    void (*run)(queue&);
};

static std::vector<test_case> cases;
static std::string driver;

// `on` is an out-of-order queue that all cases share, since each context compiles the images anew.
#define CASE(name) \
    static void name(queue& on); \
    static const bool name##_is_listed = (cases.push_back({#name, name}), true); \
    static void name([[maybe_unused]] queue& on)

#define EXPECT(value, expected) expect(#value, value, expected)

static void expect(const char* what, double value, double expected) {
    if (value != expected)
        throw std::runtime_error(
            what + (" is " + std::to_string(value) + ", not " + std::to_string(expected)));
}

// Where kernels leave what they have seen.
device_global<double[8]> seen;

struct Mixed {
    int first;
    bool flag;
    float ratio;
    int list[4];
};

// Initial values

device_global<int> zero_scalar;
device_global<Mixed> zero_struct;
CASE(starts_as_zeros) {
    EXPECT(read_value(on, zero_scalar), 0);
    run_kernel<class Zeros>(on, [] { seen[0] = 1 + zero_scalar + zero_struct.get().list[3]; });
    EXPECT(read_value(on, seen, 0), 1);
}

constexpr Mixed mixed{6, true, 0.5f, {5, 6, 7, 8}};
device_global<char> letter{'f'};
device_global<double[3]> reals{2.25, 233.5, 236.75};
device_global<int[3][2]> matrix{3, 4, 5, 6, 7, 8};
device_global<Mixed> record{mixed};
CASE(starts_with_constructor_arguments) {
    run_kernel<class Initial>(on, [] {
        seen[0] = letter, seen[1] = reals[2], seen[2] = matrix[2][0],
        seen[3] = record.get().list[1];
    });
    double expected[] = {'f', 236.75, 7, 6};
    for (size_t index = 0; index < 4; ++index) EXPECT(read_value(on, seen, index), expected[index]);
    EXPECT(read_value(on, matrix, 5), 8);
}

device_global<int> original{42};
device_global<int> copied{original};
CASE(copy_constructor_copies_initial_value) {
    EXPECT(read_value(on, copied), 42);
    run_kernel<class Copied>(on, [] { seen[0] = copied + original; });
    EXPECT(read_value(on, seen, 0), 84);
}

image_global<short> narrow{21};
device_global<long> converted{narrow};
CASE(converting_constructor_converts_initial_value) {
    run_kernel<class Converted>(on, [] { seen[0] = converted; });
    EXPECT(read_value(on, seen, 0), 21);
}

struct alignas(64) Wide {
    int first, second;
};
device_global<Wide> wide{1, 2};
CASE(over_aligned_value_keeps_initial_value) {
    run_kernel<class WideValue>(on, [] { seen[0] = wide.get().first; });
    EXPECT(read_value(on, seen, 0), 1);
    EXPECT(read_value(on, wide).second, 2);
}

CASE(over_aligned_value_is_aligned) {
    run_kernel<class WideAddress>(on, [] {
        // Through a volatile, or the compiler would assume the alignment.
        volatile uintptr_t address = reinterpret_cast<uintptr_t>(&wide.get());
        seen[0] = 1 + address % alignof(Wide);
    });
    EXPECT(read_value(on, seen, 0), 1);
}

device_global<const int> constant{11};
CASE(const_value_is_readable) {
    run_kernel<class Constant>(on, [] { seen[0] = constant; });
    EXPECT(read_value(on, seen, 0), 11);
    EXPECT(read_value(on, constant), 11);
}

// Use in kernels

device_global<int> assigned;
device_global<int[4]> indexed;
CASE(assignment_conversion_and_subscript_reach_value) {
    int amount = 3, ignored = 4;
    run_kernel<class Operators>(on, [ignored, amount] {
        (void)ignored;
        assigned = amount;
        int& reference = assigned;
        indexed[2] = ++reference;
    });
    EXPECT(read_value(on, assigned), 4);
    EXPECT(read_value(on, indexed, 2), 4);
}

device_global<Mixed> pointee;
device_global<Mixed*> pointer;
CASE(address_stays_valid_in_later_kernel) {
    run_kernel<class StorePointer>(on, [] { pointer = &pointee.get(); });
    run_kernel<class FollowPointer>(on, [] { pointer->first = 17; });
    EXPECT(read_value(on, pointee).first, 17);
}

device_global<int> through_multi_ptr{1};
CASE(multi_ptr_reaches_value) {
    run_kernel<class MultiPtr>(
        on, [] { *through_multi_ptr.get_multi_ptr<sycl::access::decorated::no>() += 5; });
    EXPECT(read_value(on, through_multi_ptr), 6);
}

struct Holder {
    static device_global<int> member;
};
device_global<int> Holder::member{1};
static device_global<int> same_name{20};
namespace inner {
device_global<int> same_name{300};
namespace {
device_global<int> hidden{4000};
}
}  // namespace inner
CASE(member_static_and_namespace_globals_are_distinct) {
    run_kernel<class Scopes>(
        on, [] { seen[0] = Holder::member + same_name + inner::same_name + inner::hidden; });
    EXPECT(read_value(on, seen, 0), 4321);
}

device_global<int, decltype(ext::properties{ext::host_access_read})> host_reads{8};
device_global<int, decltype(ext::properties{ext::host_access_write})> host_writes;
device_global<int, decltype(ext::properties{ext::host_access_none, ext::init_mode_reset})>
    host_ignores{100};
CASE(host_access_and_init_mode_keep_meaning) {
    int value = 20;
    on.copy(&value, host_writes).wait();
    run_kernel<class Properties>(on, [] { host_reads.get() += host_writes + host_ignores; });
    EXPECT(read_value(on, host_reads), 128);
}

// One value for each device and context

device_global<int> per_context{5};
static void increment_per_context(queue& on) {
    run_kernel<class PerContext>(on, [] { per_context.get() += 1; });
}

CASE(queues_of_one_context_share_value) {
    queue in_order(on, true);
    int before = read_value(on, per_context);
    increment_per_context(on);
    increment_per_context(in_order);
    EXPECT(read_value(on, per_context), before + 2);
}

CASE(contexts_have_separate_values) {
    increment_per_context(on);
    int before = read_value(on, per_context), value = 70;
    {
        queue other(driver);
        EXPECT(read_value(other, per_context), 5);
        other.copy(&value, per_context).wait();
    }
    EXPECT(read_value(on, per_context), before);
}

// Copies

device_global<int[6]> elements{0, 1, 2, 3, 4, 5};
CASE(copy_takes_count_and_start_index) {
    int source[] = {20, 30}, result[3];
    on.copy(source, elements, 2, 2).wait();
    run_kernel<class Elements>(on, [] { elements[4] += elements[3]; });
    on.copy(elements, result, 3, 2).wait();
    EXPECT(result[0] + result[1] + result[2], 84);
    EXPECT(read_value(on, elements, 1), 1);
}

device_global<char[8]> text{'a', 'b', 'c', 'd'};
CASE(memcpy_takes_size_and_offset) {
    char result[6] = {};
    on.memcpy(text, "XYZ", 3, 3).wait();
    run_kernel<class Text>(on, [] { text[1] = text[5]; });
    on.memcpy(result, text, 5, 1).wait();
    EXPECT(std::strcmp(result, "ZcXYZ"), 0);
}

CASE(copy_out_of_bounds_throws) {
    int buffer[8] = {}, error_count = 0;
    try {
        on.copy(buffer, elements, 2, 5);
    } catch (const std::exception&) {
        ++error_count;
    }
    try {
        on.memcpy(buffer, elements, 25, 0);
    } catch (const std::exception&) {
        ++error_count;
    }
    EXPECT(error_count, 2);
}

device_global<int> stage_one{3}, stage_two;
CASE(copies_and_kernels_follow_dependencies) {
    auto start = on.create_user_event();
    int buffer = 0, result = 0;
    event tripled = on.single_task<class StageOne>(events{start}, [] { stage_one.get() *= 3; });
    event fetched = on.copy(stage_one, &buffer, 1, 0, events{tripled});
    event stored = on.copy(&buffer, stage_two, 1, 0, events{fetched, tripled});
    event added = on.single_task<class StageTwo>(events{stored}, [] { stage_two.get() += 1; });
    event done = on.copy(stage_two, &result, 1, 0, events{added});
    start.complete();
    done.wait();
    EXPECT(result, 10);
}

CASE(empty_copy_passes_dependencies_on) {
    auto start = on.create_user_event();
    int value = 77, result = 0;
    event written = on.copy(&value, stage_two, 1, 0, events{start});
    event empty = on.copy(&value, stage_one, 0, 0, events{written});
    event done = on.copy(stage_two, &result, 1, 0, events{empty});
    start.complete();
    done.wait();
    EXPECT(result, 77);
}

device_global<int> blocked, independent{2};
CASE(blocked_command_delays_no_copy_or_first_launch) {
    queue fresh(driver);
    auto start = fresh.create_user_event();
    int first = 1, second = 20;
    event held = fresh.copy(&first, blocked, 1, 0, events{start});
    fresh.copy(&second, independent).wait();
    run_kernel<class Independent>(fresh, [] { independent.get() += 1 + blocked; });
    int result = read_value(fresh, independent);
    start.complete();
    held.wait();
    EXPECT(result, 21);
    EXPECT(read_value(fresh, blocked), 1);
}

// Before any image is built

alignas(64) device_global<int[4]> zeroed_array;
CASE(zeroed_array_is_copied_before_any_build) {
    queue fresh(driver);
    int value = 9;
    EXPECT(read_value(fresh, zeroed_array, 3), 0);
    fresh.copy(&value, zeroed_array, 1, 1).wait();
    EXPECT(read_value(fresh, zeroed_array, 1), 9);
#ifndef USE_LIBSYCL
    EXPECT(fresh.count_programs(), 0);
#endif
    run_kernel<class ZeroedArray>(on, [] { seen[0] = 1 + zeroed_array[1]; });
    EXPECT(read_value(on, seen, 0), 1);
}

image_global<int[3]> scoped{5, 2, 3};
CASE(image_scope_is_copied_before_any_kernel) {
    queue fresh(driver);
    int value = 40;
    EXPECT(read_value(fresh, scoped, 2), 3);
    fresh.copy(&value, scoped, 1, 1).wait();
    run_kernel<class Scoped>(fresh, [] { scoped[2] = scoped[0] + scoped[1]; });
    EXPECT(read_value(fresh, scoped, 2), 45);
    EXPECT(read_value(on, scoped, 2), 3);
}

// Globals that no kernel uses

device_global<int[4]> unused{0, 0, 3, 4};
device_global<Wide> unused_wide{1, 2};
CASE(unused_global_has_initial_value) {
    EXPECT(read_value(on, unused, 3), 4);
    EXPECT(read_value(on, unused_wide).second, 2);
}

image_global<int> unused_scoped{6};
CASE(unused_image_scope_global_has_initial_value) { EXPECT(read_value(on, unused_scoped), 6); }

device_global<int> unused_written;
image_global<int> unused_scoped_written;
CASE(unused_global_keeps_write_in_its_context) {
    queue other(driver);
    int value = 12;
    on.copy(&value, unused_written).wait();
    on.copy(&value, unused_scoped_written).wait();
    EXPECT(read_value(on, unused_written) + read_value(on, unused_scoped_written), 24);
    EXPECT(read_value(other, unused_written) + read_value(other, unused_scoped_written), 0);
}

// Two translation units

CASE(inline_global_is_shared_by_two_files) {
    run_kernel<class AddInFirstFile>(on, [] { in_two_files.get() += same_name; });
    add_in_second_file(on);
    EXPECT(read_value(on, in_two_files), 221);
}

CASE(static_global_is_private_to_its_file) {
    EXPECT(read_value(on, same_name), 20);
    EXPECT(read_second_static(on), 200);
}

CASE(external_global_is_defined_in_other_file) {
    run_kernel<class External>(on, [] { external.get() += 1; });
    EXPECT(read_value(on, external), 31);
}

// Plugins

struct plugin : plugin_functions {
    void* handle;

    explicit plugin(const char* file) : handle(dlopen(file, RTLD_NOW)) {
        if (!handle) throw std::runtime_error(dlerror());
        plugin_functions::operator=(*static_cast<plugin_functions*>(dlsym(handle, "functions")));
    }
    void unload() {
        if (handle) dlclose(handle);
        handle = nullptr;
    }
    ~plugin() { unload(); }
};

// The first has an image for each kernel, compressed. The second is from --offload-new-driver.
const char *const split_file = "split.so", *const new_driver_file = "new_driver.so";

static void increment_in_program(queue& on) {
    run_kernel<class IncrementInProgram>(on, [] { in_program_and_plugins.get() += 1; });
}

CASE(program_and_plugin_share_inline_global) {
    int before = read_value(on, in_program_and_plugins);
    plugin loaded(new_driver_file);
    increment_in_program(on);
    loaded.increment(on);
    EXPECT(read_value(on, in_program_and_plugins), before + 2);
}

CASE(inline_global_outlives_plugin) {
    int before = read_value(on, in_program_and_plugins), value = 50;
    on.copy(&value, in_plugin_kernels).wait();
    plugin(split_file).increment(on);
    increment_in_program(on);
    EXPECT(read_value(on, in_program_and_plugins), before + 2);
    EXPECT(read_value(on, in_plugin_kernels), 51);
}

CASE(reloaded_plugin_restarts_its_own_global) {
    plugin(split_file).increment(on);
    EXPECT(plugin(split_file).read_own(on), 100);
}

CASE(plugins_share_inline_global_and_unload_in_either_order) {
    for (int first = 0; first < 2; ++first) {
        plugin plugins[] = {plugin(split_file), plugin(new_driver_file)};
        plugins[first].increment(on);
        plugins[first].unload();
        plugins[1 - first].increment(on);
        EXPECT(plugins[1 - first].read_plugins_only(on), 12);
    }
}

CASE(image_scope_global_is_found_among_split_compressed_images) {
    EXPECT(plugin(split_file).double_in_image(on, 21), 42);
}

int main(int count, char** arguments) {
    driver = count > 1 ? arguments[1] : "opencl";
    if (driver == "--list") {
        for (const test_case& each : cases) std::puts(each.name);
        return 0;
    }
    queue shared(driver);
    int run_count = 0, failure_count = 0;
    for (const test_case& each : cases) {
        if (count > 2 && std::strcmp(arguments[2], each.name) != 0) continue;
        ++run_count;
        try {
            each.run(shared);
        } catch (const std::exception& error) {
            std::printf("%s: %s\n", each.name, error.what());
            ++failure_count;
        }
    }
    std::printf("%s: %d of %d cases passed\n", driver.c_str(), run_count - failure_count,
                run_count);
    std::fflush(stdout);
    return run_count == 0 || failure_count > 0;
}
