//! Green contexts, which drivers have from CUDA 12.4 on and cudarc's older bindings lack.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::{CUcontext, CUstream};

use super::status::{call, driver_function, with_relaxed_capture_mode};
use crate::error::Result;

/// Tells whether a stream, or for a default one the current context, is of a green context.
///
/// # Safety
/// The stream is live.
pub(crate) unsafe fn is_green_stream(stream: CUstream) -> bool {
    type GetGreenContext = unsafe extern "C" fn(CUstream, *mut *mut c_void) -> u32;
    let mut green = null_mut();
    // SAFETY: the caller's promise. The type is that in the driver's header.
    unsafe {
        driver_function!(cuStreamGetGreenCtx).get::<GetGreenContext>().is_some_and(
            |get_green_context| get_green_context(stream, &mut green) == 0 && !green.is_null(),
        )
    }
}

/// # Safety
/// The context is live.
pub(crate) unsafe fn is_green_context(context: CUcontext) -> Result<bool> {
    // SAFETY: the caller's promise. The thread's own context is restored.
    unsafe {
        call!(cuCtxPushCurrent_v2(context))?;
        let is_green = with_relaxed_capture_mode(|| is_green_stream(null_mut()));
        call!(cuCtxPopCurrent_v2(null_mut())).map(|()| is_green)
    }
}
