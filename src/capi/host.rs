//! The host back end, with C functions as kernels.

use std::ffi::{c_char, c_void};

use super::boundary::{call, callback};
use super::context::attach;
use super::handles::{dg_context, dg_image, dg_registry};
use super::pointers::{Opaque, array, borrow, bytes, bytes_mut, null, out, owned_bytes, text};
use super::status::dg_status;
use crate::error::error;
use crate::host::{self, Invocation, Module, NativeContext};
use crate::{Result, limits};

/// One run of a host kernel: its way to its arguments and to memory.
pub struct dg_host_run(*const Invocation);

/// A global that a host module uses.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct dg_host_global {
    /// Its name.
    pub name: *const c_char,
    /// Its size in bytes.
    pub size: usize,
    /// Optional: `size` bytes that make it a variable of the module, in place of a slot.
    pub module_value: *const c_void,
}

/// A kernel of a host module. Its code and `user` must stay valid until the image is unloaded.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct dg_host_kernel {
    /// Its name.
    pub name: *const c_char,
    /// Runs once for each launch, on the queue's thread. A failure is `DG_DEVICE_FAULT`. Of this
    /// library it may call only the `dg_host_run_` functions and `dg_fail`.
    pub body: Option<unsafe extern "C" fn(user: *mut c_void, run: *const dg_host_run) -> dg_status>,
    /// Passed to `body`.
    pub user: *mut c_void,
}

/// Makes and attaches a new context that needs no driver: real memory, and queues on threads. It
/// ends at the release of the last handle that came from it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_host_attach(
    registry: *const dg_registry,
    devices: usize,
    context: *mut *mut dg_context,
) -> dg_status {
    unsafe { attach(registry, context, || Ok(host::builder(&NativeContext::new(devices)))) }
}

/// Loads a module of C functions in a host context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_host_load(
    context: *const dg_context,
    globals: *const dg_host_global,
    global_count: usize,
    kernels: *const dg_host_kernel,
    kernel_count: usize,
    image: *mut *mut dg_image,
) -> dg_status {
    call(|| unsafe {
        let (context, image) = (&borrow(context, "context")?.0, out(image, "image")?);
        limits::check("the number of globals", global_count, limits::MAX_GLOBALS)?;
        let mut module = Module::new();
        for &dg_host_global { name, size, module_value } in array(globals, global_count, "globals")?
        {
            let name = text(name, "name")?;
            module = if module_value.is_null() {
                module.global(name, size)
            } else {
                limits::check("the size of a variable", size, limits::MAX_IMAGE_BYTES)?;
                module.variable(name, owned_bytes(module_value, size, "module_value")?)
            };
        }
        for kernel in array(kernels, kernel_count, "kernels")? {
            let (body, user) = (kernel.body.ok_or_else(|| null("body"))?, Opaque::new(kernel.user));
            module = module.kernel(text(kernel.name, "name")?, move |run| {
                callback("a kernel", || body(user.pointer(), &dg_host_run(run)))
            });
        }
        image.give(dg_image(context.load(module)?))
    })
}

unsafe fn invocation<'a>(run: *const dg_host_run) -> Result<&'a Invocation> {
    unsafe { borrow(borrow(run, "run")?.0, "run") }
}

/// Copies the argument at `index`, which must have `size` bytes. An address is a `uint64_t`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_host_run_argument(
    run: *const dg_host_run,
    index: usize,
    value: *mut c_void,
    size: usize,
) -> dg_status {
    call(|| unsafe {
        let argument = invocation(run)?.arg_bytes(index).filter(|bytes| bytes.len() == size);
        let absent = || error!(InvalidArgument, "argument {index} is missing or not {size} bytes");
        let argument = argument.ok_or_else(absent)?;
        bytes_mut(value, size, "value")?.copy_from_slice(argument);
        Ok(())
    })
}

/// Gives the address in the module's slot for a global, or that of the module's variable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_host_run_global(
    run: *const dg_host_run,
    name: *const c_char,
    address: *mut u64,
) -> dg_status {
    call(|| unsafe {
        let (run, name) = (invocation(run)?, text(name, "name")?);
        out(address, "address")?.set(run.global::<u8>(name)?.address())
    })
}

/// Reads the context's memory, with the address checked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_host_run_read(
    run: *const dg_host_run,
    address: u64,
    destination: *mut c_void,
    size: usize,
) -> dg_status {
    call(|| unsafe {
        let (run, destination) = (invocation(run)?, bytes_mut(destination, size, "destination")?);
        let values = run.at::<u8>(address, size)?.to_vec();
        destination.copy_from_slice(&values);
        Ok(())
    })
}

/// Writes the context's memory, with the address checked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_host_run_write(
    run: *const dg_host_run,
    address: u64,
    source: *const c_void,
    size: usize,
) -> dg_status {
    call(|| unsafe {
        let (run, source) = (invocation(run)?, bytes(source, size, "source")?);
        run.at::<u8>(address, size)?.write(0, source);
        Ok(())
    })
}
