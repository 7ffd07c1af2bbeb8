//! The event-based copies.

use std::ffi::c_void;

use super::boundary::call;
use super::copies::{dg_read_item, dg_write_item, read_items, span, write_items};
use super::handles::{dg_event, dg_global, dg_queue};
use super::pointers::{array, borrow, optional_out, start, wait_list_events};
use super::status::dg_status;
use super::table::{DG_MEMORY_DEVICE, DG_MEMORY_HOST, dg_memory};
use crate::backend::{Endpoint, Memory};
use crate::error::error;
use crate::transfer::Direction;
use crate::{Result, WaitList};

#[inline]
unsafe fn begin<'a>(
    queue: *const dg_queue,
    wait_list: *const *mut c_void,
    wait_count: usize,
) -> Result<WaitList<'a>> {
    unsafe { Ok(borrow(queue, "queue")?.0.wait_list(wait_list_events(wait_list, wait_count)?)) }
}

#[inline]
fn to_endpoint(
    pointer: *const c_void,
    memory: dg_memory,
    size: usize,
    what: &str,
) -> Result<Endpoint> {
    let pointer = start(pointer.cast::<u8>(), size, what)?;
    match memory {
        DG_MEMORY_HOST => Ok(Endpoint::Host(pointer)),
        DG_MEMORY_DEVICE => {
            Ok(Endpoint::Device(pointer.expose_provenance() as u64, Memory::DEVICE))
        }
        _ => Err(error!(
            InvalidArgument,
            "`memory` is {memory}, not DG_MEMORY_HOST or DG_MEMORY_DEVICE"
        )),
    }
}

/// Enqueues a write after `wait_count` native events of the queue's context. It reads `source` when
/// it runs, so that must stay valid until it has ended. `memory` is `DG_MEMORY_HOST` or
/// `DG_MEMORY_DEVICE`. Without the optional `event`, none is recorded that the library does not need.
///
/// On an out-of-order queue the `_after` calls enqueue no barrier: their work depends only on the
/// wait list, on initialisation and on exclusive uses. A `dg_backend` needs `submit_copy` for that.
/// Initialisation never depends on the wait list. Graph capture is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_write_after(
    queue: *const dg_queue,
    wait_list: *const *mut c_void,
    wait_count: usize,
    global: *const dg_global,
    offset: usize,
    source: *const c_void,
    memory: dg_memory,
    size: usize,
    event: *mut *mut dg_event,
) -> dg_status {
    call(|| unsafe {
        let after = begin(queue, wait_list, wait_count)?;
        let span = span(global, Direction::Write, offset, size)?;
        let source = to_endpoint(source, memory, size, "source")?;
        let done = after.copy_with_memory(span, (Direction::Write, source), !event.is_null())?;
        optional_out(event).give_optional(done.map(dg_event))
    })
}

/// Like `dg_write_after`, in the other direction.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_read_after(
    queue: *const dg_queue,
    wait_list: *const *mut c_void,
    wait_count: usize,
    global: *const dg_global,
    offset: usize,
    destination: *mut c_void,
    memory: dg_memory,
    size: usize,
    event: *mut *mut dg_event,
) -> dg_status {
    call(|| unsafe {
        let after = begin(queue, wait_list, wait_count)?;
        let span = span(global, Direction::Read, offset, size)?;
        let destination = to_endpoint(destination, memory, size, "destination")?;
        let done =
            after.copy_with_memory(span, (Direction::Read, destination), !event.is_null())?;
        optional_out(event).give_optional(done.map(dg_event))
    })
}

/// `dg_write_batch` after a wait list. It copies the sources during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_write_batch_after(
    queue: *const dg_queue,
    wait_list: *const *mut c_void,
    wait_count: usize,
    items: *const dg_write_item,
    count: usize,
    event: *mut *mut dg_event,
) -> dg_status {
    call(|| unsafe {
        let after = begin(queue, wait_list, wait_count)?;
        let done = write_items(after.queue, after.dependencies(), array(items, count, "items")?)?;
        optional_out(event).give(dg_event(done))
    })
}

/// `dg_read_batch` after a wait list. With the optional `event` it does not block: it enqueues a
/// copy for each item, and the destinations must stay valid until the event is complete.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_read_batch_after(
    queue: *const dg_queue,
    wait_list: *const *mut c_void,
    wait_count: usize,
    items: *const dg_read_item,
    count: usize,
    event: *mut *mut dg_event,
) -> dg_status {
    call(|| unsafe {
        let after = begin(queue, wait_list, wait_count)?;
        read_items(array(items, count, "items")?, |spans, destinations| {
            if event.is_null() {
                return after.queue.read_spans(after.dependencies(), spans, destinations);
            }
            let done = after.queue.enqueue_reads(after.dependencies(), spans, destinations)?;
            optional_out(event).give(dg_event(done))
        })
    })
}
