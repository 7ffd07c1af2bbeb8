#include "driver.hpp"

#include <cstring>

#include "callbacks.hpp"

namespace tiny {
namespace {

// OpenCL, under the library's back end.
struct opencl_driver : driver, opencl_context {
    opencl_driver() {
        cl_platform_id platform;
        cl_int status;
        check_cl(CL(clGetPlatformIDs)(1, &platform, nullptr));
        check_cl(CL(clGetDeviceIDs)(platform, CL_DEVICE_TYPE_ALL, 1, &device, nullptr));
        context = CL(clCreateContext)(nullptr, 1, &device, nullptr, nullptr, &status);
        check_cl(status);
    }
    ~opencl_driver() override { CL(clReleaseContext)(context); }

    dg::context attach() override {
        return dg::make<dg::context>(dg_opencl_attach, dg_registry_default(), context, nullptr, 0);
    }
    dg::dpcpp_programs create_programs(const dg::dpcpp& globals,
                                       const dg::context& attached) override {
        return {globals, attached, "spir64"};
    }
    dg::queue create_queue(const dg::context& attached, bool in_order) override {
        std::shared_ptr<_cl_command_queue> native(create_native_queue(in_order),
                                                  CL(clReleaseCommandQueue));
        return dg::make<dg::queue>(dg_opencl_queue, attached.get(), native.get());
    }

    cl_command_queue create_native_queue(bool in_order) {
        cl_queue_properties flags = in_order ? 0 : CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE;
        cl_queue_properties properties[] = {CL_QUEUE_PROPERTIES, flags, 0};
        cl_int status;
        cl_command_queue queue =
            CL(clCreateCommandQueueWithProperties)(context, device, properties, &status);
        check_cl(status);
        return queue;
    }

    static event adopt_event(cl_event native) {
        std::shared_ptr<_cl_event> owner(native, CL(clReleaseEvent));
        return {native, [owner, native] { check_cl(CL(clWaitForEvents)(1, &native)); }};
    }

    event launch(void* queue, void* module, const char* name,
                 const std::vector<argument>& arguments,
                 const std::vector<void*>& wait_list) override {
        cl_int status;
        cl_kernel created = CL(clCreateKernel)(cl_program(module), name, &status);
        check_cl(status);
        std::shared_ptr<_cl_kernel> kernel(created, CL(clReleaseKernel));
        dg::check(dg_opencl_allow_indirect_access(kernel.get()));
        for (cl_uint index = 0; index < arguments.size(); ++index)
            check_cl(CL(clSetKernelArg)(kernel.get(), index, arguments[index].size,
                                        arguments[index].value));
        auto* waits =
            wait_list.empty() ? nullptr : reinterpret_cast<const cl_event*>(wait_list.data());
        size_t item_count = 1;
        cl_event done;
        check_cl(CL(clEnqueueNDRangeKernel)(cl_command_queue(queue), kernel.get(), 1, nullptr,
                                            &item_count, nullptr, wait_list.size(), waits, &done));
        check_cl(CL(clFlush)(cl_command_queue(queue)));
        return adopt_event(done);
    }

    user_event create_user_event() override {
        cl_int status;
        cl_event native = CL(clCreateUserEvent)(context, &status);
        check_cl(status);
        return {adopt_event(native),
                [native] { check_cl(CL(clSetUserEventStatus)(native, CL_COMPLETE)); }};
    }
};

// OpenCL, under a table of the runtime's own. It builds its programs itself.
struct callback_driver : opencl_driver {
    callbacks table{{context, device}};

    dg::context attach() override { return table.attach(); }
    // The native queue is never released, because Intel's CPU runtime can deadlock at the last
    // release of an out-of-order queue.
    dg::queue create_queue(const dg::context& attached, bool in_order) override {
        return attached.adopt_queue(create_native_queue(in_order), 0,
                                    in_order ? 0 : DG_QUEUE_OUT_OF_ORDER);
    }
    dg::dpcpp_programs create_programs(const dg::dpcpp& globals,
                                       const dg::context& attached) override {
        auto build = [](void* user, const dg_context* attached, const dg_dpcpp_binary*,
                        const void* code, size_t size, const dg_manifest* manifest,
                        dg_image** image) {
            cl_int created;
            cl_program program = CL(clCreateProgramWithIL)(cl_context(user), code, size, &created);
            if (created != CL_SUCCESS) return to_status(created);
            dg_status status =
                to_status(CL(clBuildProgram)(program, 0, nullptr, "", nullptr, nullptr));
            if (status == DG_OK) status = dg_image_adopt(attached, program, manifest, image);
            if (status != DG_OK) CL(clReleaseProgram)(program);
            return status;
        };
        auto release = [](void*, void* program) { CL(clReleaseProgram)(cl_program(program)); };
        return {globals, attached, "spir64", build, release, context};
    }
};

// CUDA, whose streams are in order.
struct cuda_driver : driver {
    void* context = nullptr;

    // The function's parameters have the types of the arguments.
    template <class... Arguments> static int try_call(const char* name, Arguments... arguments) {
        return reinterpret_cast<int (*)(Arguments...)>(find_function("libcuda.so.1", name))(
            arguments...);
    }
    template <class... Arguments> static void call(const char* name, Arguments... arguments) {
        if (int status = try_call(name, arguments...))
            throw std::runtime_error(name + (" failed with status " + std::to_string(status)));
    }

    cuda_driver() {
        int device = 0;
        call("cuInit", 0u);
        call("cuDeviceGet", &device, 0);
        call("cuCtxCreate_v2", &context, 0u, device);
    }
    ~cuda_driver() override { try_call("cuCtxDestroy_v2", context); }

    dg::context attach() override {
        return dg::make<dg::context>(dg_cuda_attach, dg_registry_default(), context);
    }
    dg::dpcpp_programs create_programs(const dg::dpcpp& globals,
                                       const dg::context& attached) override {
        return {globals, attached, "nvptx64"};
    }
    dg::queue create_queue(const dg::context& attached, bool) override {
        return attached.create_queue();
    }

    event launch(void* stream, void* module, const char* name,
                 const std::vector<argument>& arguments,
                 const std::vector<void*>& wait_list) override {
        void *function = nullptr, *done = nullptr;
        std::vector<const void*> values;
        for (const argument& each : arguments) values.push_back(each.value);
        call("cuCtxSetCurrent", context);
        call("cuModuleGetFunction", &function, module, name);
        for (void* each : wait_list) call("cuStreamWaitEvent", stream, each, 0u);
        call("cuLaunchKernel", function, 1u, 1u, 1u, 1u, 1u, 1u, 0u, stream, values.data(),
             nullptr);
        call("cuEventCreate", &done, 0u);
        std::shared_ptr<void> owner(done,
                                    [](void* event) { try_call("cuEventDestroy_v2", event); });
        call("cuEventRecord", done, stream);
        return {done, [owner] { call("cuEventSynchronize", owner.get()); }};
    }

    user_event create_user_event() override { throw std::runtime_error("CUDA has no user events"); }
};

}  // namespace

std::unique_ptr<driver> create_driver(const std::string& name) {
    if (name == "opencl") return std::make_unique<opencl_driver>();
    if (name == "callbacks") return std::make_unique<callback_driver>();
    if (name == "cuda") return std::make_unique<cuda_driver>();
    throw std::runtime_error("the driver is opencl, callbacks or cuda, not " + name);
}

void remove_unused_arguments(const dg_dpcpp_binary& binary, const char* kernel,
                             std::vector<argument>& arguments) {
    for (auto* set = binary.sets_begin; set != binary.sets_end; ++set) {
        if (std::strcmp(set->name, "SYCL/kernel param opt") != 0) continue;
        for (auto* property = set->begin; property != set->end; ++property) {
            if (std::strcmp(property->name, kernel) != 0) continue;
            // A bit count of 8 bytes, and then a bit for each argument that is set if it is gone.
            auto* mask = static_cast<const unsigned char*>(property->value) + 8;
            for (size_t index = std::min<size_t>(arguments.size(), 8 * (property->size - 8));
                 index-- > 0;)
                if (mask[index / 8] >> index % 8 & 1) arguments.erase(arguments.begin() + index);
        }
    }
}

}  // namespace tiny
