// The typed half of the runtime: the members of sycl::queue for tasks and device globals.
#pragma once

#include <stdexcept>

#include <sycl/detail/kernel_desc.hpp>
#include <sycl/ext/oneapi/device_global/device_global.hpp>

#include "runtime.hpp"

namespace tiny {

namespace ext = sycl::ext::oneapi::experimental;

// The attribute makes DPC++ compile the lambda for the device, as in sycl::handler.
template <class Name, class Kernel> [[clang::sycl_kernel]] void entry(const Kernel& kernel) {
    kernel();
}

// Out of order unless it is created otherwise, as SYCL's is.
class queue : public basic_queue {
    template <class T> using element = std::remove_all_extents_t<T>;

    template <class T, class Properties>
    static global_reference describe(const ext::device_global<T, Properties>& global) {
        return {&global, sizeof(T), alignof(T),
                Properties::template has_property<ext::device_image_scope_key>()};
    }

  public:
    using basic_queue::basic_queue;

    template <class Name, class Kernel> event single_task(const events& after, Kernel kernel) {
#ifdef __SYCL_DEVICE_ONLY__
        entry<Name>(kernel);
        return {};
#else
        // The compiler tells which bytes of the lambda are which argument.
        using info = sycl::detail::KernelInfo<Name>;
        std::vector<argument> arguments;
        for (unsigned index = 0; index < info::getNumParams(); ++index) {
            const auto& parameter = info::getParamDesc(index);
            if (parameter.kind != sycl::detail::kernel_param_kind_t::kind_std_layout)
                throw std::runtime_error("this runtime's kernels capture only plain data");
            arguments.push_back({reinterpret_cast<const char*>(&kernel) + parameter.offset,
                                 size_t(parameter.info)});
        }
        return launch(info::getName(), arguments, after);
#endif
    }

    template <class T, class Properties>
    event memcpy(ext::device_global<T, Properties>& to, const void* source, size_t size = sizeof(T),
                 size_t offset = 0, const events& after = {}) {
        return write(describe(to), offset, source, size, after);
    }
    template <class T, class Properties>
    event memcpy(void* destination, const ext::device_global<T, Properties>& from,
                 size_t size = sizeof(T), size_t offset = 0, const events& after = {}) {
        return read(describe(from), offset, destination, size, after);
    }
    template <class T, class Properties>
    event copy(const element<T>* source, ext::device_global<T, Properties>& to,
               size_t count = sizeof(T) / sizeof(element<T>), size_t start_index = 0,
               const events& after = {}) {
        return memcpy(to, source, count * sizeof *source, start_index * sizeof *source, after);
    }
    template <class T, class Properties>
    event copy(const ext::device_global<T, Properties>& from, element<T>* destination,
               size_t count = sizeof(T) / sizeof(element<T>), size_t start_index = 0,
               const events& after = {}) {
        return memcpy(destination, from, count * sizeof *destination,
                      start_index * sizeof *destination, after);
    }
};

}  // namespace tiny
