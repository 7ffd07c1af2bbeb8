//! Attachment, the services of a context, and teardown.

use std::ffi::{c_char, c_void};

use super::boundary::{call, callback};
use super::handles::{dg_context, dg_registry};
use super::pointers::{Opaque, borrow, bytes_mut, null, optional_out, out, present};
use super::status::dg_status;
use crate::sync::fork;
use crate::{Context, ContextBuilder, HookId, Result, cuda};

/// Work that a call runs before it returns.
pub type dg_work = Option<unsafe extern "C" fn(user: *mut c_void) -> dg_status>;

/// Frees a callback's `user` data, once the library will make no more calls with it.
pub type dg_cleanup = Option<unsafe extern "C" fn(user: *mut c_void)>;

/// A teardown hook. `context` is lent for the call.
pub type dg_hook =
    Option<unsafe extern "C" fn(user: *mut c_void, context: *const dg_context) -> dg_status>;

/// What a context holds. After teardown all is 0, but for two equal numbers of handles.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct dg_report {
    /// Live instances, on all devices. Image-scope globals are not counted.
    pub instances: usize,
    /// The bytes of those instances.
    pub instance_bytes: usize,
    /// Allocations that instances and temporaries are cut from.
    pub blocks: usize,
    /// The bytes of those allocations.
    pub block_bytes: usize,
    /// Pinned host memory for staging copies.
    pub staging_bytes: usize,
    /// Modules that are loaded, or that a graph still holds.
    pub modules: usize,
    /// Events that the library or the caller holds.
    pub events_in_use: usize,
    /// Events waiting in the pool.
    pub events_pooled: usize,
    /// Queues lent from the pool.
    pub queues_in_use: usize,
    /// Queues waiting in the pool.
    pub queues_pooled: usize,
    /// Library handles ever made.
    pub handles_created: usize,
    /// Library handles destroyed.
    pub handles_destroyed: usize,
    /// Zeros, for later fields.
    pub reserved: [usize; 12],
}

/// A callback's data, which is cleaned up when dropped.
pub(super) struct UserData {
    user: Opaque,
    cleanup: dg_cleanup,
}

impl UserData {
    pub unsafe fn new(user: *mut c_void, cleanup: dg_cleanup) -> Self {
        Self { user: Opaque::new(user), cleanup }
    }

    pub fn pointer(&self) -> *mut c_void {
        self.user.pointer()
    }
}

impl Drop for UserData {
    fn drop(&mut self) {
        if let Some(cleanup) = self.cleanup.filter(|_| !fork::in_child()) {
            unsafe { cleanup(self.pointer()) }
        }
    }
}

/// The body of every attach function.
pub(super) unsafe fn attach(
    registry: *const dg_registry,
    context: *mut *mut dg_context,
    builder: impl FnOnce() -> Result<ContextBuilder>,
) -> dg_status {
    call(|| unsafe {
        let (registry, context) = (&borrow(registry, "registry")?.0, out(context, "context")?);
        // Before the back end is made, which may take a lock that the parent held.
        fork::check()?;
        context.give(dg_context(builder()?.registry(registry).attach()?))
    })
}

/// Attaches a live `CUcontext`, without retaining it. Attaching one twice shares its values.
/// Tear down before destroying it, or call `dg_context_forget` after.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_cuda_attach(
    registry: *const dg_registry,
    native: *mut c_void,
    context: *mut *mut dg_context,
) -> dg_status {
    unsafe {
        attach(registry, context, || cuda::builder_from_raw(present(native, "native")?.cast()))
    }
}

/// Gives another handle of the same context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_context_clone(
    context: *const dg_context,
    clone: *mut *mut dg_context,
) -> dg_status {
    call(|| unsafe { out(clone, "clone")?.give(dg_context(borrow(context, "context")?.0.clone())) })
}

/// Gives the number of devices. They are known by their index.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_context_device_count(
    context: *const dg_context,
    count: *mut usize,
) -> dg_status {
    call(|| unsafe { out(count, "count")?.set(borrow(context, "context")?.0.device_count()) })
}

/// Runs `work` with the context current, so that no call inside has to switch, and then restores
/// the caller's. It fails if `work` does. `user` is optional here and for every other callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_context_scope(
    context: *const dg_context,
    work: dg_work,
    user: *mut c_void,
) -> dg_status {
    call(|| unsafe {
        let (context, work) = (held(context)?, work.ok_or_else(|| null("work"))?);
        context.scope(|| callback("the work of a scope", || work(user)))?
    })
}

/// For calls that run callbacks, which may release the caller's handle.
unsafe fn held(context: *const dg_context) -> Result<Context> {
    Ok(unsafe { borrow(context, "context")? }.0.clone())
}

/// Grows the pool until it has `count` free queues for the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_context_reserve_queues(
    context: *const dg_context,
    device: usize,
    count: usize,
) -> dg_status {
    call(|| unsafe { borrow(context, "context")?.0.reserve_queues(device, count) })
}

/// Grows the pool until it has `count` free events, if the driver can make events ahead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_context_reserve_events(
    context: *const dg_context,
    count: usize,
) -> dg_status {
    call(|| unsafe { borrow(context, "context")?.0.reserve_events(count) })
}

/// Does all lazy work now, and blocks until it has ended: every declared global is made on every
/// device, and every image is made ready. It needs a back end that can make queues.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_context_make_ready(context: *const dg_context) -> dg_status {
    call(|| unsafe { borrow(context, "context")?.0.make_ready() })
}

/// Counts what the context holds. It also works after teardown.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_context_report(
    context: *const dg_context,
    report: *mut dg_report,
) -> dg_status {
    call(|| unsafe {
        let (context, report) = (&borrow(context, "context")?.0, out(report, "report")?);
        let held = context.report()?;
        report.set(dg_report {
            instances: held.instances.len(),
            instance_bytes: held.instances.iter().map(|instance| instance.bytes).sum(),
            blocks: held.blocks,
            block_bytes: held.block_bytes,
            staging_bytes: held.staging_bytes,
            modules: held.modules,
            events_in_use: held.events_in_use,
            events_pooled: held.events_pooled,
            queues_in_use: held.queues_in_use,
            queues_pooled: held.queues_pooled,
            handles_created: held.handles_created,
            handles_destroyed: held.handles_destroyed,
            reserved: [0; _],
        })
    })
}

/// Writes the report as text, with a line for each instance. As with `snprintf`, it writes at most
/// `capacity` bytes, the last a NUL, and the optional `length` gets that of the whole text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_context_report_text(
    context: *const dg_context,
    buffer: *mut c_char,
    capacity: usize,
    length: *mut usize,
) -> dg_status {
    call(|| unsafe {
        let buffer = bytes_mut(buffer.cast(), capacity, "buffer")?;
        let text = borrow(context, "context")?.0.report()?.to_string();
        if let Some(room) = capacity.checked_sub(1) {
            let kept = text.len().min(room);
            buffer[..kept].copy_from_slice(&text.as_bytes()[..kept]);
            buffer[kept] = 0;
        }
        optional_out(length).set(text.len())
    })
}

/// Frees the instances of all globals, after waiting for work in flight, and keeps the context
/// attached. Images become unready, and the next use of a global starts from its initial value.
/// It is `DG_IN_USE` while a graph uses one of the instances.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_context_remove_associated_resources(
    context: *const dg_context,
) -> dg_status {
    call(|| unsafe { borrow(context, "context")?.0.remove_associated_resources() })
}

/// Registers a hook for teardown. Hooks run once, last in first out, with the context current and
/// no lock held, while globals can still be used. `id` is optional.
///
/// The optional `cleanup` runs once: after the hook, when the hook is removed or its context
/// forgotten, or when this call fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_context_on_teardown(
    context: *const dg_context,
    hook: dg_hook,
    cleanup: dg_cleanup,
    user: *mut c_void,
    id: *mut u64,
) -> dg_status {
    call(|| unsafe {
        let user = UserData::new(user, cleanup);
        let (context, hook) = (&borrow(context, "context")?.0, hook.ok_or_else(|| null("hook"))?);
        let run = move |context: &Context| {
            callback("a teardown hook", || hook(user.pointer(), &dg_context(context.clone())))
        };
        optional_out(id).set(context.on_teardown(run)?.0)
    })
}

/// Drops a hook without running it, as a plugin must before it is unloaded. The optional `removed`
/// tells whether it had yet to run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_context_remove_hook(
    context: *const dg_context,
    id: u64,
    removed: *mut bool,
) -> dg_status {
    call(|| unsafe { optional_out(removed).set(held(context)?.remove_hook(HookId(id))?) })
}

/// Ends the attachment: refuses new uses, waits for work in flight, runs the hooks, and frees every
/// allocation, module, pooled queue, event and cached handle. Handles then give `DG_TORN_DOWN`.
///
/// One failing release does not stop the rest; calling again retries it. During a graph capture,
/// or between a begin call and its end on this thread, it is refused and changes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_context_teardown(context: *const dg_context) -> dg_status {
    call(|| unsafe { held(context)?.teardown() })
}

/// Forgets a native context that has ended, or is about to, without teardown. From then on no
/// driver call is made and no hook runs. No work of the context may be running.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_context_forget(context: *const dg_context) -> dg_status {
    call(|| unsafe { held(context)?.forget() })
}
