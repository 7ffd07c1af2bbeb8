//! Kernels, and launches that the library makes.

use std::ffi::{c_char, c_void};

use super::boundary::call;
use super::handles::{dg_global, dg_image, dg_kernel, dg_queue};
use super::pointers::{Opaque, array, borrow, bytes, out, read_sized, text};
use super::status::dg_status;
use crate::LaunchConfig;
use crate::error::error;

/// The shape of a launch.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct dg_launch_config {
    /// Blocks in each dimension.
    pub grid: [u32; 3],
    /// Threads of a block in each dimension.
    pub block: [u32; 3],
    /// Dynamic shared memory for each block.
    pub shared_bytes: u32,
    /// Its own `sizeof`, or 0 if no later field is set.
    pub struct_size: usize,
}

/// What the `value` of a `dg_argument` is.
pub type dg_argument_kind = u32;
/// A pointer to `size` bytes of plain data.
pub const DG_ARGUMENT_VALUE: dg_argument_kind = 0;
/// A device pointer, which the kernel gets as it is.
pub const DG_ARGUMENT_ADDRESS: dg_argument_kind = 1;
/// A `dg_global`, whose address the kernel gets.
pub const DG_ARGUMENT_GLOBAL: dg_argument_kind = 2;

/// One argument of a kernel.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct dg_argument {
    /// A `DG_ARGUMENT_` value.
    pub kind: dg_argument_kind,
    /// See `kind`.
    pub value: *const c_void,
    /// Used by `DG_ARGUMENT_VALUE` only.
    pub size: usize,
}

/// Finds a kernel by its symbol. The driver may load it now, and wait for work on the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_image_kernel(
    image: *const dg_image,
    name: *const c_char,
    kernel: *mut *mut dg_kernel,
) -> dg_status {
    call(|| unsafe {
        let (image, name) = (&borrow(image, "image")?.0, text(name, "name")?);
        out(kernel, "kernel")?.give(dg_kernel(image.kernel(name)?))
    })
}

/// Gives the native kernel, valid until its image is unloaded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_kernel_native(
    kernel: *const dg_kernel,
    native: *mut *mut c_void,
) -> dg_status {
    call(|| unsafe {
        out(native, "native")?.set(Opaque(borrow(kernel, "kernel")?.0.raw().0).pointer())
    })
}

/// Prepares the kernel's image and enqueues the kernel. The arguments must be those that it takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_launch(
    queue: *const dg_queue,
    kernel: *const dg_kernel,
    config: *const dg_launch_config,
    arguments: *const dg_argument,
    count: usize,
) -> dg_status {
    call(|| unsafe {
        let dg_launch_config { grid, block, shared_bytes, .. } =
            read_sized!(dg_launch_config, config)?;
        let mut launch = borrow(kernel, "kernel")?.0.launch_builder(&borrow(queue, "queue")?.0)?;
        for &dg_argument { kind, value, size } in array(arguments, count, "arguments")? {
            match kind {
                DG_ARGUMENT_VALUE if size == 0 => {
                    return Err(error!(InvalidArgument, "an argument's size is 0"));
                }
                DG_ARGUMENT_VALUE => launch.bytes(bytes(value, size, "value")?),
                DG_ARGUMENT_ADDRESS => launch.address(value.expose_provenance() as u64),
                DG_ARGUMENT_GLOBAL => launch.arg(&borrow(value.cast::<dg_global>(), "value")?.0),
                _ => return Err(error!(InvalidArgument, "the argument kind {kind} is unknown")),
            };
        }
        launch.launch(LaunchConfig {
            grid_dim: grid.into(),
            block_dim: block.into(),
            shared_mem_bytes: shared_bytes,
        })
    })
}
