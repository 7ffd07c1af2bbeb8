//! The release of each handle.

use super::handles::*;
use super::{pointers, registry, sections};

/// Releases a handle. Like every release function, it ignores null. Handles of attached contexts keep
/// the registry alive. After the last, its contexts are torn down, since nothing can reach their values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_registry_release(registry: *mut dg_registry) {
    if !std::ptr::eq(registry, registry::dg_registry_default()) {
        unsafe { pointers::release(registry) }
    }
}

/// Releases a handle. The global stays registered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_global_release(global: *mut dg_global) {
    unsafe { pointers::release(global) }
}

/// Releases a handle. The context stays attached, with its values, until `dg_context_teardown`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_context_release(context: *mut dg_context) {
    unsafe { pointers::release(context) }
}

/// Releases a handle, and ends what this thread has begun on it. If another thread has begun
/// something, the release takes effect at its end. A pooled queue then goes back to its pool, and an
/// adopted one may be destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_queue_release(queue: *mut dg_queue) {
    sections::end_all_on(queue);
    unsafe { pointers::release(queue) }
}

/// Releases an event, complete or not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_event_release(event: *mut dg_event) {
    unsafe { pointers::release(event) }
}

/// Releases a handle. Once its kernels and variables are released too, a later load or
/// teardown unloads the image.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_image_release(image: *mut dg_image) {
    unsafe { pointers::release(image) }
}

/// Releases a handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_kernel_release(kernel: *mut dg_kernel) {
    unsafe { pointers::release(kernel) }
}

/// Releases a snapshot.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_snapshot_release(snapshot: *mut dg_snapshot) {
    unsafe { pointers::release(snapshot) }
}
