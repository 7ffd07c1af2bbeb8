//! CUDA modules: those loaded from bytes, and cudarc's, which show no handle.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUjit_option};
use cudarc::driver::{CudaModule, CudaStream, DevicePtr};

use super::status::{call, call_raw, check};
use crate::backend::{Code, RawKernel, RawModule, Symbol};
use crate::error::{Error, Result, allocate_zeroed, error};
use crate::format;

/// A module that cudarc loaded, with the stream that its `get_global` asks for.
#[derive(Clone)]
pub(crate) struct CudarcModule(pub Arc<CudaModule>, pub Arc<CudaStream>);

/// Marks a handle as a boxed [`CudarcModule`]. A `CUmodule` is an aligned pointer.
const BOXED: usize = 1;
const NOT_FOUND: u32 = 500;
/// Stands for a module of the CUDA runtime, which shows no handle.
pub(crate) const RUNTIME_MODULE: RawModule = RawModule(0);

fn get_boxed(module: RawModule) -> Option<*mut CudarcModule> {
    (module.0 & BOXED != 0).then_some((module.0 & !BOXED) as *mut CudarcModule)
}

pub(super) fn load(code: Code<'_>) -> Result<RawModule> {
    match code {
        Code::Bytes(bytes) => load_bytes(bytes),
        Code::Object(object) => match object.downcast_ref::<CudarcModule>() {
            Some(module) => Ok(RawModule(Box::into_raw(Box::new(module.clone())) as usize | BOXED)),
            None => Err(error!(Unsupported, "a CUDA context loads PTX, cubin and fatbin")),
        },
    }
}

fn load_bytes(bytes: &[u8]) -> Result<RawModule> {
    // The driver takes no length. It trusts the headers, and reads text up to a NUL.
    let bytes = format::prepare_for_driver(bytes)?;
    let mut words = allocate_zeroed::<u64>(bytes.len() / 8 + 1)?;
    bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(&bytes);

    let mut log = [0_u8; 4096];
    let mut options =
        [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values = [log.as_mut_ptr().cast(), std::ptr::without_provenance_mut(log.len())];
    let (mut module, image) = (null_mut(), words.as_ptr().cast());
    // SAFETY: the image is aligned, whole and followed by a NUL, and the log has the stated size.
    let loaded = unsafe {
        call!(cuModuleLoadDataEx(&mut module, image, 2, options.as_mut_ptr(), values.as_mut_ptr()))
    };
    loaded.map(|()| RawModule(module as usize)).map_err(|error| {
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        let advice = format::get_link_advice(&bytes);
        let explained = Error::new(error.kind(), format!("{error}{advice}\n{log}").trim_end());
        explained.with_driver_code(error.driver_code().unwrap_or_default())
    })
}

/// # Safety
/// The module is from [`load`], and is not used again.
pub(super) unsafe fn unload(module: RawModule) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match get_boxed(module) {
            Some(module) => drop(Box::from_raw(module)),
            None => call!(cuModuleUnload(module.0 as sys::CUmodule))?,
        }
    }
    Ok(())
}

/// # Safety
/// The module is loaded.
pub(super) unsafe fn symbol(module: RawModule, name: &CStr) -> Result<Option<Symbol>> {
    let (mut address, mut size) = (0, 0);
    // SAFETY: the caller's promise.
    let status = unsafe {
        match get_boxed(module).map(|module| &*module) {
            None if module == RUNTIME_MODULE => NOT_FOUND,
            None => {
                call_raw!(cuModuleGetGlobal_v2(
                    &mut address,
                    &mut size,
                    module.0 as _,
                    name.as_ptr()
                ))
            }
            Some(CudarcModule(module, stream)) => get_status(
                module
                    .get_global(&name.to_string_lossy(), stream)
                    .map(|view| (address, size) = (view.device_ptr(stream).0, view.len())),
            ),
        }
    };
    check_found("cuModuleGetGlobal", status, Symbol { address, size: Some(size) })
}

/// # Safety
/// The module is loaded.
pub(super) unsafe fn kernel(module: RawModule, name: &CStr) -> Result<Option<RawKernel>> {
    let mut function = null_mut();
    // SAFETY: the caller's promise.
    let status = unsafe {
        match get_boxed(module).map(|module| &*module) {
            None => call_raw!(cuModuleGetFunction(&mut function, module.0 as _, name.as_ptr())),
            Some(CudarcModule(module, _)) => get_status(
                module
                    .load_function(&name.to_string_lossy())
                    .map(|loaded| function = loaded.cu_function()),
            ),
        }
    };
    check_found("cuModuleGetFunction", status, RawKernel(function as usize))
}

fn get_status(result: Result<(), cudarc::driver::DriverError>) -> u32 {
    result.map_or_else(|error| error.0 as u32, |()| 0)
}

fn check_found<T>(call: &str, status: u32, value: T) -> Result<Option<T>> {
    if status == NOT_FOUND {
        return Ok(None);
    }
    check(call, status).map(|()| Some(value))
}
