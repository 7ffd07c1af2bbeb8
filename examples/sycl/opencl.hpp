// OpenCL, loaded at run time so that a binary starts on a machine without it.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_ext.h>

#include <device_global.hpp>

namespace tiny {

inline void* find_function(const char* library, const char* name) {
    void* handle = dlopen(library, RTLD_NOW);
    void* function = handle ? dlsym(handle, name) : nullptr;
    if (!function) throw std::runtime_error(dlerror());
    return function;
}

#define CL(name) \
    [] { \
        static auto found = \
            reinterpret_cast<decltype(&name)>(tiny::find_function("libOpenCL.so.1", #name)); \
        return found; \
    }()

inline dg_status to_status(cl_int status) {
    return status == CL_SUCCESS ? DG_OK : dg_fail(DG_DRIVER, status, "an OpenCL call failed");
}

inline void check_cl(cl_int status) { dg::check(to_status(status)); }

// A context and its one device, which the caller keeps alive.
struct opencl_context {
    cl_context context;
    cl_device_id device;

    template <class Function> Function find_extension(const char* name) const {
        cl_platform_id platform;
        check_cl(
            CL(clGetDeviceInfo)(device, CL_DEVICE_PLATFORM, sizeof platform, &platform, nullptr));
        void* function = CL(clGetExtensionFunctionAddressForPlatform)(platform, name);
        if (!function) throw std::runtime_error(std::string("the driver has no ") + name);
        return reinterpret_cast<Function>(function);
    }
};

}  // namespace tiny
