//! Launches, through `cuLaunchKernelEx`, which costs the host less than `cuLaunchKernel`.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use cudarc::driver::{LaunchConfig, sys};

use super::status::call;
use crate::backend::Argument;
use crate::error::Result;

/// The pointers to this many arguments are kept on the stack.
const FEW_ARGUMENTS: usize = 32;

/// # Safety
/// The context is current, the handles are its own, and the arguments are the function's.
#[inline(always)]
pub(super) unsafe fn launch_kernel(
    stream: sys::CUstream,
    function: usize,
    config: &LaunchConfig,
    arguments: &[Argument<'_>],
) -> Result<()> {
    let LaunchConfig { grid_dim: grid, block_dim: block, shared_mem_bytes } = *config;
    let config = sys::CUlaunchConfig {
        gridDimX: grid.0,
        gridDimY: grid.1,
        gridDimZ: grid.2,
        blockDimX: block.0,
        blockDimY: block.1,
        blockDimZ: block.2,
        sharedMemBytes: shared_mem_bytes,
        hStream: stream,
        attrs: null_mut(),
        numAttrs: 0,
    };
    // SAFETY: the caller's promise. The driver reads one pointer for each argument.
    let launch = |pointers: *mut *mut c_void| unsafe {
        call!(cuLaunchKernelEx(&config, function as _, pointers, null_mut()))
    };
    if arguments.len() <= FEW_ARGUMENTS {
        let mut pointers = [MaybeUninit::uninit(); FEW_ARGUMENTS];
        pointers.iter_mut().zip(arguments).for_each(|(to, from)| _ = to.write(get_pointer(from)));
        launch(pointers.as_mut_ptr().cast())
    } else {
        launch(collect_pointers(arguments).as_mut_ptr())
    }
}

#[inline(always)]
fn get_pointer(argument: &Argument<'_>) -> *mut c_void {
    match argument {
        Argument::Value(bytes) => bytes.as_ptr() as *mut c_void,
        Argument::Address(address) => std::ptr::from_ref(address) as *mut c_void,
    }
}

#[cold]
#[inline(never)]
fn collect_pointers(arguments: &[Argument<'_>]) -> Vec<*mut c_void> {
    arguments.iter().map(get_pointer).collect()
}
