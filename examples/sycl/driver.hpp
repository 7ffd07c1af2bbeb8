// The runtime's own driver layer: a native context, its queues, and launches.
#pragma once

#include <device_global.hpp>

#include "runtime.hpp"

namespace tiny {

struct driver {
    virtual ~driver() = default;
    virtual dg::context attach() = 0;
    virtual dg::dpcpp_programs create_programs(const dg::dpcpp& globals,
                                               const dg::context& attached) = 0;
    virtual dg::queue create_queue(const dg::context& attached, bool in_order) = 0;
    virtual event launch(void* queue, void* module, const char* kernel,
                         const std::vector<argument>& arguments,
                         const std::vector<void*>& wait_list) = 0;
    virtual user_event create_user_event() = 0;
};

std::unique_ptr<driver> create_driver(const std::string& name);

// Drops the arguments that the compiler has optimised out of a kernel.
void remove_unused_arguments(const dg_dpcpp_binary& binary, const char* kernel,
                             std::vector<argument>& arguments);

}  // namespace tiny
