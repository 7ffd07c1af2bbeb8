//! Queues and events.

use std::ffi::c_void;

use super::boundary::call;
use super::handles::{dg_context, dg_event, dg_queue};
use super::pointers::{Opaque, array, borrow, check_flags, out};
use super::status::dg_status;
use crate::backend::{NativeQueue, RawQueue};

/// Work may start before earlier work has ended. The library puts barriers around its own, except
/// in the `_after` calls that take a wait list.
pub const DG_QUEUE_OUT_OF_ORDER: u32 = 1;

/// Takes an idle in-order queue from the context's pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_queue_create(
    context: *const dg_context,
    device: usize,
    queue: *mut *mut dg_queue,
) -> dg_status {
    call(|| unsafe {
        let context = &borrow(context, "context")?.0;
        out(queue, "queue")?.give(dg_queue(context.create_queue(device)?))
    })
}

/// Wraps a queue of this context that the caller owns, and keeps valid until the handle is released
/// or the context torn down. `native` goes to the back end as it is: on CUDA it is a `CUstream`, and
/// null is the default stream. `flags` are `DG_QUEUE_` flags.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_queue_adopt(
    context: *const dg_context,
    native: *mut c_void,
    device: usize,
    flags: u32,
    queue: *mut *mut dg_queue,
) -> dg_status {
    call(|| unsafe {
        let (context, queue) = (&borrow(context, "context")?.0, out(queue, "queue")?);
        check_flags(flags, DG_QUEUE_OUT_OF_ORDER)?;
        context.state().driver.check_device(device)?;
        if context.backend_name() == crate::cuda::backend::NAME {
            return queue.give(dg_queue(context.queue_from_raw(native.cast())?));
        }
        let mut described = NativeQueue::new(RawQueue(Opaque::new(native).0), device);
        described.in_order = flags & DG_QUEUE_OUT_OF_ORDER == 0;
        queue.give(dg_queue(context.adopt_queue(described)?))
    })
}

/// Gives the native queue. A pooled one is valid until the handle is released or teardown.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_queue_native(
    queue: *const dg_queue,
    native: *mut *mut c_void,
) -> dg_status {
    call(|| unsafe {
        out(native, "native")?.set(Opaque(borrow(queue, "queue")?.0.raw().0).pointer())
    })
}

/// Makes later work on the queue wait for events of the same context. This is how a copy, a batch
/// or a launch gets its dependencies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_queue_after(
    queue: *const dg_queue,
    events: *const *mut dg_event,
    count: usize,
) -> dg_status {
    call(|| unsafe {
        let (queue, events) = (&borrow(queue, "queue")?.0, array(events, count, "events")?);
        events.iter().try_for_each(|&event| borrow(event, "events[i]").map(drop))?;
        let events = events.iter().flat_map(|&event| borrow(event, "events[i]"));
        queue.after(events.map(|event| &event.0)).map(drop)
    })
}

/// Gives an event that completes when the work now on the queue has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_queue_record(
    queue: *const dg_queue,
    event: *mut *mut dg_event,
) -> dg_status {
    call(|| unsafe { out(event, "event")?.give(dg_event(borrow(queue, "queue")?.0.record()?)) })
}

/// Blocks until the work now on the queue has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_queue_synchronize(queue: *const dg_queue) -> dg_status {
    call(|| unsafe { borrow(queue, "queue")?.0.synchronize() })
}

/// Tells whether the event's work has ended. After teardown it has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_event_is_complete(
    event: *const dg_event,
    complete: *mut bool,
) -> dg_status {
    call(|| unsafe { out(complete, "complete")?.set(borrow(event, "event")?.0.is_complete()?) })
}

/// Blocks until the event's work has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_event_wait(event: *const dg_event) -> dg_status {
    call(|| unsafe { borrow(event, "event")?.0.wait() })
}

/// Gives the native event, valid until the handle is released or teardown.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_event_native(
    event: *const dg_event,
    native: *mut *mut c_void,
) -> dg_status {
    call(|| unsafe {
        out(native, "native")?.set(Opaque(borrow(event, "event")?.0.raw()?.0).pointer())
    })
}
