// The same work through DPC++'s runtime, and through the C interface's event-based calls.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "../../examples/sycl/callbacks.hpp"
// After the OpenCL headers.
#include <sycl/backend/opencl.hpp>
#include <sycl/detail/device_global_map.hpp>

#include "workload.hpp"

// A new context with the program built and no global made. It holds the driver's own objects too,
// so that neither side's teardown pays for their end.
struct fresh_context {
    static constexpr auto opencl = sycl::backend::opencl;

    struct sycl_objects {
        bool in_order;
        sycl::context context{sycl::device(sycl::cpu_selector_v)};
        sycl::queue queue{context, context.get_devices()[0],
                          in_order ? sycl::property_list{sycl::property::queue::in_order()}
                                   : sycl::property_list{}};
        sycl::kernel_bundle<sycl::bundle_state::executable> bundle =
            sycl::get_kernel_bundle<Sum, sycl::bundle_state::executable>(context);
        sycl::kernel kernel = bundle.get_kernel<Sum>();
    };

    bool in_order;
    std::optional<sycl_objects> runtime{std::in_place, in_order};
    cl_context context = sycl::get_native<opencl>(runtime->context);
    cl_device_id device = sycl::get_native<opencl>(runtime->queue.get_device());
    cl_command_queue queue = sycl::get_native<opencl>(runtime->queue);
    cl_program program = sycl::get_native<opencl>(runtime->bundle).at(0);
    uint64_t* sum = sycl::malloc_host<uint64_t>(1, runtime->context);

    explicit fresh_context(bool in_order) : in_order(in_order) {}
    ~fresh_context() {
        runtime.reset();
        clReleaseProgram(program);
        // Intel's CPU runtime can deadlock at the last release of an out-of-order queue.
        if (in_order) clReleaseCommandQueue(queue);
        clReleaseContext(context);
    }
};

// Which globals a batch touches, and their first words.
struct batch {
    std::vector<size_t> indices;
    std::vector<uint64_t> values;
};

struct with_dpcpp : fresh_context {
    using fresh_context::fresh_context;

    void first_launch() { launch({}); }

    void write_and_launch(const batch& writes) {
        std::vector<sycl::event> written;
        for (size_t at = 0; at < writes.indices.size(); ++at) {
            sycl::event done =
                runtime->queue.copy(&writes.values[at], *globals[writes.indices[at]], 1);
            if (!in_order) written.push_back(done);
        }
        launch(written);
    }

    void read(batch& reads) {
        for (size_t at = 0; at < reads.indices.size(); ++at)
            runtime->queue.copy(*globals[reads.indices[at]], &reads.values[at], 1);
        runtime->queue.wait();
    }

    void teardown() { runtime.reset(); }

  private:
    void launch(const std::vector<sycl::event>& after) {
        (after.empty() ? runtime->queue.single_task(Sum{sum})
                       : runtime->queue.single_task(after, Sum{sum}))
            .wait();
    }
};

// What the static constructors tell the library, as they tell DPC++.
struct registration {
    dg::dpcpp halves{dg_registry_default()};
    std::unordered_map<const void*, dg::global> handles;

    static registration& get() {
        static registration it;
        return it;
    }
};

// On the library's OpenCL back end, or on a table with only the required callbacks.
template <bool uses_callbacks> struct with_library : fresh_context {
    using fresh_context::fresh_context;
    tiny::callbacks table{{context, device}};

    void attach() {
        auto adopt = [](void* program, const dg_context* attached, const dg_dpcpp_binary*,
                        const void*, size_t, const dg_manifest* manifest, dg_image** image) {
            return uses_callbacks ? dg_image_adopt(attached, program, manifest, image)
                                  : dg_opencl_adopt(attached, &program, 1, manifest, image);
        };
        if (uses_callbacks) {
            attached = table.attach();
            work = attached.adopt_queue(queue, 0, in_order ? 0 : DG_QUEUE_OUT_OF_ORDER);
        } else {
            attached =
                dg::make<dg::context>(dg_opencl_attach, dg_registry_default(), context, nullptr, 0);
            work = dg::make<dg::queue>(dg_opencl_queue, attached.get(), queue);
        }
        programs.emplace(registration::get().halves, attached, "spir64", adopt, nullptr, program);
    }

    void first_launch() {
        attach();
        const char* name = sycl::get_kernel_id<Sum>().get_name();
        image = programs->find_kernel(name);
        kernel = clCreateKernel(program, name, nullptr);
        dg::check(dg_opencl_allow_indirect_access(kernel));
        launch({});
    }

    void write_and_launch(const batch& writes) {
        std::vector<dg_write_item> items(writes.indices.size());
        for (size_t at = 0; at < items.size(); ++at)
            items[at] = {find(writes.indices[at]), 0, &writes.values[at], sizeof(uint64_t)};
        auto written = dg::make<dg::event>(dg_write_batch_after, work.get(), nullptr, 0,
                                           items.data(), items.size());
        launch(in_order ? std::vector<void*>{} : std::vector<void*>{written.native()});
    }

    void read(batch& reads) {
        std::vector<dg_read_item> items(reads.indices.size());
        for (size_t at = 0; at < items.size(); ++at)
            items[at] = {find(reads.indices[at]), 0, &reads.values[at], sizeof(uint64_t)};
        dg::check(dg_read_batch_after(work.get(), nullptr, 0, items.data(), items.size(), nullptr));
    }

    // A runtime that embeds the library still has its own objects to end.
    void teardown() {
        attached.teardown();
        if (kernel) clReleaseKernel(std::exchange(kernel, nullptr));
        image = {}, programs.reset(), work = {}, attached = {};
        runtime.reset();
    }

    // A table by host address, as DPC++ has, with the library's handle in each entry.
    const dg_global* find(size_t index) {
        dg::global& handle = registration::get().handles.at(globals[index]);
        if (!handle) handle = programs->find(globals[index]);
        return handle.get();
    }

    dg::context attached;
    dg::queue work;

  private:
    void launch(std::vector<void*> wait_list) {
        size_t item_count = 1;
        cl_event done;
        {
            dg::prepared ready(work, image, wait_list);
            auto* waits =
                wait_list.empty() ? nullptr : reinterpret_cast<cl_event*>(wait_list.data());
            tiny::check_cl(set_pointer(kernel, 0, sum));
            tiny::check_cl(clEnqueueNDRangeKernel(queue, kernel, 1, nullptr, &item_count,
                                                  &item_count, wait_list.size(), waits, &done));
        }
        tiny::check_cl(clWaitForEvents(1, &done));
        clReleaseEvent(done);
    }

    clSetKernelArgMemPointerINTEL_fn set_pointer =
        table.find_extension<clSetKernelArgMemPointerINTEL_fn>("clSetKernelArgMemPointerINTEL");
    std::optional<dg::dpcpp_programs> programs;
    dg::image image;
    cl_kernel kernel = nullptr;
};

// These two hide libsycl's functions, and pass each call on.

extern "C" void __sycl_register_lib(void* library) {
    reinterpret_cast<decltype(&__sycl_register_lib)>(dlsym(RTLD_NEXT, __func__))(library);
    registration::get().halves.register_library(library);
}

void sycl::detail::device_global_map::add(const void* object, const char* id) {
    static void* original = dlsym(RTLD_NEXT, "_ZN4sycl3_V16detail17device_global_map3addEPKvPKc");
    reinterpret_cast<decltype(&add)>(original)(object, id);
    registration::get().halves.add(object, id);
    registration::get().handles.try_emplace(object);
}
