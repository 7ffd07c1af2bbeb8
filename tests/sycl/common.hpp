// Lets one source run on the runtime of examples/sycl or, with -DUSE_LIBSYCL, on DPC++'s own.
#pragma once

#include <stdexcept>
#include <string>

#ifdef USE_LIBSYCL
#include <CL/cl.h>
#include <sycl/backend/opencl.hpp>
#include <sycl/sycl.hpp>

namespace runtime {

using sycl::event;

struct user_event : event {
    std::function<void()> complete;
};

struct queue : sycl::queue {
    explicit queue(const std::string&, bool in_order = false)
        : queue(sycl::context(sycl::device(sycl::cpu_selector_v)), in_order) {}
    queue(const queue& other, bool in_order) : queue(other.get_context(), in_order) {}
    queue(const sycl::context& context, bool in_order)
        : sycl::queue(context, context.get_devices()[0],
                      in_order ? sycl::property_list{sycl::property::queue::in_order()}
                               : sycl::property_list{}) {}

    user_event create_user_event() {
        cl_event native =
            clCreateUserEvent(sycl::get_native<sycl::backend::opencl>(get_context()), nullptr);
        return {sycl::make_event<sycl::backend::opencl>({native}, get_context()),
                [native] { clSetUserEventStatus(native, CL_COMPLETE); }};
    }
};

}  // namespace runtime
#else
#include "../../examples/sycl/queue.hpp"
namespace runtime = tiny;
#endif

namespace ext = sycl::ext::oneapi::experimental;
using ext::device_global;
using runtime::event;
using runtime::queue;
using events = std::vector<event>;

template <class T>
using image_global = device_global<T, decltype(ext::properties{ext::device_image_scope})>;

template <class T, class Properties>
auto read_value(queue& on, const device_global<T, Properties>& global, size_t index = 0,
                const events& after = {}) {
    std::remove_const_t<std::remove_all_extents_t<T>> value{};
    on.memcpy(&value, global, sizeof value, index * sizeof value, after).wait();
    return value;
}

template <class Name, class Kernel> void run_kernel(queue& on, Kernel kernel) {
    on.single_task<Name>(events{}, kernel).wait();
}
