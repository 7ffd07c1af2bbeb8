//! What only a changed function table can show.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr::null;
use std::sync::Arc;

use opencl_sys::*;

use super::OpenClBackend;
use super::api::{Api, Id, api, create, failure};
use super::context_api::ContextApi;
use super::kernel::ONE_THREAD;
use super::native::Lease;
use super::program::options_for;
use crate::copy::Source;
use crate::opencl::{Device, Module, NativeContext};
use crate::queue::OwnedBytes;
use crate::{AnyGlobal, Context, ContextBuilder, ErrorKind, Registry, Result};

/// Attaches a new context whose driver has been changed.
fn attach_with(change: impl FnOnce(&mut Api)) -> Result<Context> {
    let (mut api, device) = (*api()?, Id::of(Device::first()?.raw()));
    change(&mut api);
    // SAFETY: the device is live, and the lease holds a reference of its own.
    let lease = unsafe {
        let context = create!(api, clCreateContext(null(), 1, &device, null(), null()))?;
        let lease = Lease::new(&api, context, &[device], true);
        (api.clReleaseContext)(context);
        lease?
    };
    let builder = ContextBuilder::new(OpenClBackend::new(&lease.0));
    builder.keep_alive(lease).registry(&Registry::new()).attach()
}

#[test]
#[ignore = "needs an OpenCL device"]
fn a_kernel_is_launched_only_with_indirect_access_to_each_supported_kind_of_memory() -> Result<()> {
    thread_local! {
        static ALLOWED: RefCell<Vec<(Id, cl_uint)>> = const { RefCell::new(Vec::new()) };
        static ALLOWED_AT_LAUNCH: RefCell<Vec<cl_uint>> = const { RefCell::new(Vec::new()) };
    }
    unsafe extern "C" fn set(kernel: Id, kind: cl_uint, size: usize, on: *const cl_bool) -> cl_int {
        // SAFETY: the arguments are those meant for the driver.
        unsafe {
            let status = (api().unwrap().clSetKernelExecInfo)(kernel, kind, size, on);
            if status == CL_SUCCESS && *on == CL_TRUE {
                ALLOWED.with_borrow_mut(|allowed| allowed.push((kernel, kind)));
            }
            status
        }
    }
    unsafe extern "C" fn set_argument(
        kernel: Id,
        index: cl_uint,
        size: usize,
        value: *const u8,
    ) -> cl_int {
        let of_kernel = |&(each, kind): &(Id, cl_uint)| (each == kernel).then_some(kind);
        ALLOWED_AT_LAUNCH
            .set(ALLOWED.with_borrow(|all| all.iter().filter_map(of_kernel).collect()));
        // SAFETY: the arguments are those meant for the driver.
        unsafe { (api().unwrap().clSetKernelArg)(kernel, index, size, value) }
    }
    unsafe extern "C" fn query(
        device: Id,
        name: cl_uint,
        size: usize,
        to: *mut c_void,
        needed: *mut usize,
    ) -> cl_int {
        // SAFETY: the arguments are those meant for the driver.
        unsafe {
            let status = (api().unwrap().clGetDeviceInfo)(device, name, size, to, needed);
            if name == CL_DEVICE_SINGLE_DEVICE_SHARED_MEM_CAPABILITIES_INTEL {
                to.write_bytes(0, size);
            }
            status
        }
    }
    let context = attach_with(|api| {
        (api.clSetKernelExecInfo, api.clSetKernelArg, api.clGetDeviceInfo) =
            (set, set_argument, query)
    })?;
    let count = context.registry().declare("COUNT", &1_u32)?;
    let source = "global uint* COUNT; kernel void add(uint amount) { *COUNT += amount; }";
    let kernel = context.load(Module::new(source).global("COUNT", 4))?.kernel("add")?;
    let queue = context.create_queue(0)?;
    ALLOWED_AT_LAUNCH.take();
    // SAFETY: the kernel takes one `uint`.
    unsafe { kernel.launch_builder(&queue)?.arg(&2_u32).launch(ONE_THREAD)? };

    let mut allowed = ALLOWED_AT_LAUNCH.take();
    allowed.sort_unstable();
    let supported_kinds = [
        CL_KERNEL_EXEC_INFO_INDIRECT_HOST_ACCESS_INTEL,
        CL_KERNEL_EXEC_INFO_INDIRECT_DEVICE_ACCESS_INTEL,
    ];
    assert_eq!((allowed, count.read(&queue)?), (supported_kinds.into(), 3));
    Ok(())
}

#[test]
#[ignore = "needs an OpenCL device"]
fn a_device_without_unified_shared_memory_is_refused_by_the_name_of_the_extension() {
    unsafe extern "C" fn query(
        device: Id,
        name: cl_uint,
        size: usize,
        to: *mut c_void,
        needed: *mut usize,
    ) -> cl_int {
        // The vendor is a text that lists no extension.
        let name = if name == CL_DEVICE_EXTENSIONS { CL_DEVICE_VENDOR } else { name };
        // SAFETY: the arguments are those meant for the driver.
        unsafe { (api().unwrap().clGetDeviceInfo)(device, name, size, to, needed) }
    }
    let error = attach_with(|api| api.clGetDeviceInfo = query).unwrap_err();
    assert_eq!((error.kind(), error.device()), (ErrorKind::Unsupported, Some(0)));
    assert!(error.to_string().contains("lacks cl_intel_unified_shared_memory"), "{error}");
}

#[test]
#[ignore = "needs an OpenCL device"]
fn a_platform_without_a_function_of_the_extension_is_refused_by_its_name() {
    unsafe extern "C" fn find(_: Id, _: *const std::ffi::c_char) -> *mut c_void {
        std::ptr::null_mut()
    }
    let error = attach_with(|api| api.clGetExtensionFunctionAddressForPlatform = find).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("clDeviceMemAllocINTEL of cl_intel_unified"), "{error}");
}

#[test]
#[ignore = "needs an OpenCL device"]
fn a_copy_whose_flush_fails_keeps_its_source_until_teardown() -> Result<()> {
    thread_local!(static FAILS: Cell<bool> = const { Cell::new(false) });
    unsafe extern "C" fn flush(queue: Id) -> cl_int {
        // SAFETY: the argument is the one meant for the driver.
        if FAILS.get() { CL_OUT_OF_HOST_MEMORY } else { unsafe { (api().unwrap().clFlush)(queue) } }
    }
    let context = attach_with(|api| api.clFlush = flush)?;
    let (global, queue) =
        (context.registry().declare("BYTES", &[0_u8; 64])?, context.create_queue(0)?);
    context.make_ready()?;
    let source = Arc::new(vec![1_u8; 64]);
    FAILS.set(true);
    let written = queue
        .write_span(global.target().whole_span()?, Source::Owned(&(source.clone() as OwnedBytes)));
    FAILS.set(false);
    assert_eq!(written.unwrap_err().kind(), ErrorKind::DeviceFault);
    assert_eq!(Arc::strong_count(&source), 2, "the copy may still be reading its source");
    assert_eq!(context.teardown().unwrap_err().kind(), ErrorKind::DeviceFault);
    assert_eq!(Arc::strong_count(&source), 1);
    Ok(())
}

#[test]
fn out_of_resources_is_out_of_memory_only_from_an_allocation() {
    let kinds = ["clDeviceMemAllocINTEL", "clWaitForEvents", "clEnqueueNDRangeKernel"]
        .map(|call| failure(call, CL_OUT_OF_RESOURCES).kind());
    assert_eq!(kinds, [ErrorKind::OutOfMemory, ErrorKind::DeviceFault, ErrorKind::Driver]);
}

#[test]
#[ignore = "needs an OpenCL device"]
fn only_a_gpu_that_finds_variables_by_name_is_asked_to_export_them() -> Result<()> {
    unsafe extern "C" fn find(
        _: Id,
        _: Id,
        _: *const std::ffi::c_char,
        _: *mut usize,
        _: *mut u64,
    ) -> cl_int {
        CL_INVALID_VALUE
    }
    let native = NativeContext::new(&[Device::first()?])?;
    for (is_cpu, finds_variables) in [(false, true), (false, false), (true, true)] {
        let (devices, variable_pointer) =
            (native.calls().devices.clone(), finds_variables.then_some(find as _));
        let calls = ContextApi { is_cpu, variable_pointer, devices, ..*native.calls() };
        // SAFETY: `native` holds the device.
        let options = unsafe { options_for(&calls, calls.devices[0], "", true) }?;
        assert_eq!(
            options.to_string_lossy().contains("-cl-take-global-address"),
            !is_cpu && finds_variables
        );
    }
    Ok(())
}
