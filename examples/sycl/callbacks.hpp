// A back end with only the required callbacks, on Intel's OpenCL CPU runtime.
#pragma once

#include "opencl.hpp"

namespace tiny {

struct callbacks : opencl_context {
    using find_variable_fn = cl_int (*)(cl_device_id, cl_program, const char*, size_t*, uint64_t*);

    clDeviceMemAllocINTEL_fn allocate =
        find_extension<clDeviceMemAllocINTEL_fn>("clDeviceMemAllocINTEL");
    clMemFreeINTEL_fn free = find_extension<clMemFreeINTEL_fn>("clMemFreeINTEL");
    clEnqueueMemcpyINTEL_fn copy = find_extension<clEnqueueMemcpyINTEL_fn>("clEnqueueMemcpyINTEL");
    find_variable_fn find_variable =
        find_extension<find_variable_fn>("clGetDeviceGlobalVariablePointerINTEL");

    dg::context attach() {
        dg_backend table{};
        table.struct_size = sizeof table;
        table.name = "tiny";
        table.user = this;
        table.identity = uintptr_t(context);
        table.devices = 1;
        table.allocate = [](void* user, size_t, size_t size, dg_placement, uint64_t* address) {
            auto& self = *static_cast<callbacks*>(user);
            *address =
                uintptr_t(self.allocate(self.context, self.device, nullptr, size, 0, nullptr));
            return *address ? DG_OK : dg_fail(DG_OUT_OF_MEMORY, 0, "clDeviceMemAllocINTEL failed");
        };
        table.deallocate = [](void* user, size_t, uint64_t address, dg_placement) {
            auto& self = *static_cast<callbacks*>(user);
            return to_status(self.free(self.context, reinterpret_cast<void*>(address)));
        };
        table.submit_copy = [](void* user, const dg_submission* submission,
                               const dg_transfer* transfer) {
            return to_status(static_cast<callbacks*>(user)->copy(
                cl_command_queue(submission->queue), transfer->blocking,
                reinterpret_cast<void*>(transfer->to), reinterpret_cast<void*>(transfer->from),
                transfer->size, submission->wait_count,
                reinterpret_cast<const cl_event*>(submission->wait_list),
                reinterpret_cast<cl_event*>(submission->event)));
        };
        table.record = [](void*, void* queue, void** event) {
            return to_status(CL(clEnqueueMarkerWithWaitList)(cl_command_queue(queue), 0, nullptr,
                                                             reinterpret_cast<cl_event*>(event)));
        };
        table.wait = [](void*, void* queue, void* event) {
            return to_status(CL(clEnqueueBarrierWithWaitList)(
                cl_command_queue(queue), 1, reinterpret_cast<cl_event*>(&event), nullptr));
        };
        table.is_complete = [](void*, void* event, bool* complete) {
            cl_int state = CL_QUEUED;
            cl_int status = CL(clGetEventInfo)(cl_event(event), CL_EVENT_COMMAND_EXECUTION_STATUS,
                                               sizeof state, &state, nullptr);
            *complete = state == CL_COMPLETE;
            return state < 0 ? dg_fail(DG_DEVICE_FAULT, state, "a command failed")
                             : to_status(status);
        };
        table.block_on = [](void*, void* event) {
            return to_status(CL(clWaitForEvents)(1, reinterpret_cast<cl_event*>(&event)));
        };
        table.destroy_event = [](void*, void* event) {
            return to_status(CL(clReleaseEvent)(cl_event(event)));
        };
        table.symbol = [](void* user, void* module, size_t, const char* name, uint64_t* address,
                          size_t* size) {
            auto& self = *static_cast<callbacks*>(user);
            cl_int status =
                self.find_variable(self.device, cl_program(module), name, size, address);
            return status == CL_INVALID_ARG_VALUE ? DG_NOT_FOUND : to_status(status);
        };
        return dg::make<dg::context>(dg_backend_attach, dg_registry_default(), &table);
    }
};

}  // namespace tiny
