//! Each driver's own calls. The cases pass live addresses, and keep sources until they synchronise.

use std::ffi::{CStr, c_void};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use cudarc::driver::CudaContext;
use device_global::{ContextBuilder, cuda, host, opencl};

use crate::support::AnyResult;
use crate::support::driver::{self, Stream, cu};

/// A queue is its native handle.
pub trait Driver: Sync {
    fn name(&self) -> String;
    fn builder(&self) -> AnyResult<ContextBuilder>;
    fn has_modules(&self) -> bool {
        false
    }
    /// Called by each thread before its other calls.
    fn bind(&self) -> AnyResult {
        Ok(())
    }
    fn allocate(&self, bytes: usize) -> AnyResult<u64>;
    fn free(&self, address: u64, bytes: usize) -> AnyResult;
    fn write(&self, queue: usize, to: u64, bytes: &[u8]) -> AnyResult;
    /// Blocks.
    fn read(&self, queue: usize, bytes: &mut [u8], from: u64) -> AnyResult;
    fn copy(&self, queue: usize, to: u64, from: u64, len: usize) -> AnyResult;
    fn synchronize(&self, queue: usize) -> AnyResult;
}

/// Opens the named driver, or else CUDA where there is a GPU and the host where there is none.
pub fn open(name: Option<&str>) -> AnyResult<Box<dyn Driver>> {
    Ok(match name {
        Some("cuda") => Box::new(Cuda(cuda::primary_context(0)?)),
        Some("opencl") => Box::new(OpenCl::new()?),
        Some("host") => Box::new(Host(host::NativeContext::new(1))),
        Some(other) => return Err(format!("there is no back end {other:?}").into()),
        None => open(Some("cuda")).or_else(|_| open(Some("host")))?,
    })
}

struct Cuda(Arc<CudaContext>);

impl Driver for Cuda {
    fn name(&self) -> String {
        self.0.name().unwrap_or_default()
    }

    fn builder(&self) -> AnyResult<ContextBuilder> {
        Ok(cuda::builder(&self.0)?)
    }

    fn has_modules(&self) -> bool {
        true
    }

    fn bind(&self) -> AnyResult {
        Ok(self.0.bind_to_thread()?)
    }

    fn allocate(&self, bytes: usize) -> AnyResult<u64> {
        driver::allocate(bytes)
    }

    fn free(&self, address: u64, _: usize) -> AnyResult {
        driver::free(address)
    }

    fn write(&self, queue: usize, to: u64, bytes: &[u8]) -> AnyResult {
        Stream(queue).write(to, bytes)
    }

    fn read(&self, queue: usize, bytes: &mut [u8], from: u64) -> AnyResult {
        // A copy to pageable memory returns when it is complete.
        cu!(cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), from, bytes.len(), queue as _));
        Ok(())
    }

    fn copy(&self, queue: usize, to: u64, from: u64, len: usize) -> AnyResult {
        cu!(cuMemcpyDtoDAsync_v2(to, from, len, queue as _));
        Ok(())
    }

    fn synchronize(&self, queue: usize) -> AnyResult {
        Stream(queue).synchronize()
    }
}

/// The host has no driver, so its plain calls are the allocator's and `memcpy`.
struct Host(host::NativeContext);

// The blocks below rest on the module's comment.
#[allow(clippy::undocumented_unsafe_blocks)]
impl Driver for Host {
    fn name(&self) -> String {
        "the host back end, beside memcpy".into()
    }

    fn builder(&self) -> AnyResult<ContextBuilder> {
        Ok(host::builder(&self.0))
    }

    fn allocate(&self, bytes: usize) -> AnyResult<u64> {
        Ok(Box::into_raw(Box::<[u8]>::new_uninit_slice(bytes)).cast::<u8>() as u64)
    }

    fn free(&self, address: u64, bytes: usize) -> AnyResult {
        drop(unsafe { Vec::from_raw_parts(address as *mut u8, 0, bytes) });
        Ok(())
    }

    fn write(&self, queue: usize, to: u64, bytes: &[u8]) -> AnyResult {
        self.copy(queue, to, bytes.as_ptr() as u64, bytes.len())
    }

    fn read(&self, queue: usize, bytes: &mut [u8], from: u64) -> AnyResult {
        self.copy(queue, bytes.as_mut_ptr() as u64, from, bytes.len())
    }

    fn copy(&self, _: usize, to: u64, from: u64, len: usize) -> AnyResult {
        unsafe { (to as *mut u8).copy_from(from as *const u8, len) };
        Ok(())
    }

    fn synchronize(&self, _: usize) -> AnyResult {
        Ok(())
    }
}

struct OpenCl {
    native: opencl::NativeContext,
    name: String,
    allocate: unsafe extern "C" fn(usize, usize, *const u64, usize, u32, *mut i32) -> u64,
    free: unsafe extern "C" fn(usize, u64) -> i32,
    copy: unsafe extern "C" fn(usize, u32, u64, u64, usize, u32, *const usize, *mut usize) -> i32,
    finish: unsafe extern "C" fn(usize) -> i32,
    _loader: libloading::Library,
}

fn check(status: i32) -> AnyResult {
    if status == 0 { Ok(()) } else { Err(format!("OpenCL error {status}").into()) }
}

impl OpenCl {
    fn new() -> AnyResult<Self> {
        const CL_DEVICE_PLATFORM: u32 = 0x1031;
        type GetInfo = unsafe extern "C" fn(*mut c_void, u32, usize, *mut usize, *mut usize) -> i32;
        type Find = unsafe extern "C" fn(usize, *const std::ffi::c_char) -> usize;
        let device = opencl::Device::first()?;
        let (native, mut platform) =
            (opencl::NativeContext::new(std::slice::from_ref(&device))?, 0);
        // SAFETY: the types are those of OpenCL's headers, and the device has the extension.
        unsafe {
            let loader = libloading::Library::new("libOpenCL.so.1")?;
            let get_info = *loader.get::<GetInfo>("clGetDeviceInfo")?;
            check(get_info(device.raw(), CL_DEVICE_PLATFORM, 8, &mut platform, null_mut()))?;
            let find = *loader.get::<Find>("clGetExtensionFunctionAddressForPlatform")?;
            let find = |name: &CStr| find(platform, name.as_ptr());
            Ok(Self {
                native,
                name: device.name()?,
                allocate: std::mem::transmute_copy(&find(c"clDeviceMemAllocINTEL")),
                free: std::mem::transmute_copy(&find(c"clMemFreeINTEL")),
                copy: std::mem::transmute_copy(&find(c"clEnqueueMemcpyINTEL")),
                finish: *loader.get("clFinish")?,
                _loader: loader,
            })
        }
    }

    fn enqueue(&self, queue: usize, blocking: bool, to: u64, from: u64, len: usize) -> AnyResult {
        // SAFETY: see the module's comment.
        check(unsafe { (self.copy)(queue, blocking.into(), to, from, len, 0, null(), null_mut()) })
    }
}

// The blocks below rest on the module's comment.
#[allow(clippy::undocumented_unsafe_blocks)]
impl Driver for OpenCl {
    fn name(&self) -> String {
        format!("OpenCL on {}", self.name)
    }

    fn builder(&self) -> AnyResult<ContextBuilder> {
        Ok(opencl::builder(&self.native))
    }

    fn allocate(&self, bytes: usize) -> AnyResult<u64> {
        let (context, device, mut status) =
            (self.native.raw() as usize, self.native.devices()[0] as usize, 0);
        let address = unsafe { (self.allocate)(context, device, null(), bytes, 0, &mut status) };
        check(status).map(|()| address)
    }

    fn free(&self, address: u64, _: usize) -> AnyResult {
        check(unsafe { (self.free)(self.native.raw() as usize, address) })
    }

    fn write(&self, queue: usize, to: u64, bytes: &[u8]) -> AnyResult {
        self.enqueue(queue, false, to, bytes.as_ptr() as u64, bytes.len())
    }

    fn read(&self, queue: usize, bytes: &mut [u8], from: u64) -> AnyResult {
        self.enqueue(queue, true, bytes.as_mut_ptr() as u64, from, bytes.len())
    }

    fn copy(&self, queue: usize, to: u64, from: u64, len: usize) -> AnyResult {
        self.enqueue(queue, false, to, from, len)
    }

    fn synchronize(&self, queue: usize) -> AnyResult {
        check(unsafe { (self.finish)(queue) })
    }
}
