//! The OpenCL back end.

use std::ffi::{c_char, c_void};

use super::boundary::call;
use super::context::attach;
use super::handles::{dg_context, dg_image, dg_queue, dg_registry};
use super::image::dg_manifest;
use super::pointers::{array, borrow, bytes_mut, out, read_sized, text};
use super::status::dg_status;
use crate::error::error;
use crate::opencl::{self, NativeContext};
use crate::{Result, limits};

/// Attaches a live `cl_context`. Attaching one twice shares its values. Tear down before releasing
/// it, because OpenCL keeps a context for as long as it has allocations.
///
/// The optional `devices` are its `count` `cl_device_id`s, in the order of their indices. Give them
/// for sub-devices, because PoCL lists their parent. A device without
/// `cl_intel_unified_shared_memory` is `DG_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_opencl_attach(
    registry: *const dg_registry,
    native: *mut c_void,
    devices: *const *mut c_void,
    count: usize,
    context: *mut *mut dg_context,
) -> dg_status {
    unsafe {
        attach(registry, context, || {
            Ok(opencl::builder(&NativeContext::from_raw(
                native,
                per_device(devices, count, "devices")?,
            )?))
        })
    }
}

unsafe fn per_device<'a>(
    handles: *const *mut c_void,
    count: usize,
    what: &str,
) -> Result<&'a [*mut c_void]> {
    limits::check("the number of devices", count, limits::MAX_DEVICES)?;
    unsafe { array(handles, count, what) }
}

/// Wraps and retains a `cl_command_queue`, in order or not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_opencl_queue(
    context: *const dg_context,
    native: *mut c_void,
    queue: *mut *mut dg_queue,
) -> dg_status {
    call(|| unsafe {
        out(queue, "queue")?.give(dg_queue(borrow(context, "context")?.0.opencl_queue(native)?))
    })
}

/// Takes in and retains built `cl_program`s, in place of `dg_image_adopt`: one for each device, or
/// one for all. On PoCL their source needs `dg_opencl_locator`, and sub-devices need one each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_opencl_adopt(
    context: *const dg_context,
    programs: *const *mut c_void,
    count: usize,
    manifest: *const dg_manifest,
    image: *mut *mut dg_image,
) -> dg_status {
    call(|| unsafe {
        let (context, image) = (&borrow(context, "context")?.0, out(image, "image")?);
        let manifest = read_sized!(dg_manifest, manifest)?.translate()?;
        image.give(dg_image(
            context.adopt_opencl(per_device(programs, count, "programs")?, &manifest)?,
        ))
    })
}

/// Gives a device's `cl_program`, valid until the image is unloaded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_opencl_program(
    image: *const dg_image,
    device: usize,
    program: *mut *mut c_void,
) -> dg_status {
    call(|| unsafe {
        let (image, program) = (&borrow(image, "image")?.0, out(program, "program")?);
        image.context().state().driver.check_device(device)?;
        program.set(image.opencl_programs()?[device])
    })
}

/// Lets a `cl_kernel` that the caller launches itself reach globals through its slots. A GPU needs
/// that once for each kernel; `dg_launch` has it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_opencl_allow_indirect_access(kernel: *mut c_void) -> dg_status {
    call(|| unsafe { opencl::allow_indirect_access(kernel) })
}

/// Gives a kernel to append to OpenCL C, through which the library finds `count` program-scope
/// variables on a CPU driver that cannot, such as PoCL.
///
/// `length` gets its length without the final NUL. With a `capacity` of 0 that is all; any other
/// that is too small is `DG_OUT_OF_BOUNDS`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_opencl_locator(
    symbols: *const *const c_char,
    count: usize,
    buffer: *mut c_char,
    capacity: usize,
    length: *mut usize,
) -> dg_status {
    call(|| unsafe {
        limits::check("the number of globals", count, limits::MAX_GLOBALS)?;
        let symbols =
            array(symbols, count, "symbols")?.iter().map(|&symbol| text(symbol, "symbols"));
        let source = opencl::locator(symbols.collect::<Result<Vec<_>>>()?)? + "\0";
        let (buffer, length) =
            (bytes_mut(buffer.cast(), capacity, "buffer")?, out(length, "length")?);
        match buffer.get_mut(..source.len()) {
            Some(room) => room.copy_from_slice(source.as_bytes()),
            None if capacity == 0 => {}
            None => return Err(error!(OutOfBounds, "the locator needs {} bytes", source.len())),
        }
        length.set(source.len() - 1)
    })
}
