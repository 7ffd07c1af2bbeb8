//! Copies and batches.

use std::ffi::c_void;

use smallvec::SmallVec;

use super::boundary::call;
use super::handles::{dg_event, dg_global, dg_queue};
use super::pointers::{array, borrow, bytes, bytes_mut, optional_out, start};
use super::status::dg_status;
use crate::api::Dependencies;
use crate::backend::{Endpoint, Memory};
use crate::copy::Source;
use crate::error::error;
use crate::transfer::Direction::{self, Read, Write};
use crate::transfer::{self, Span};
use crate::{AnyGlobal, Event, Queue, Result};

/// A batch of up to this many copies is described on the stack.
const INLINE_COPIES: usize = 64;

/// One write of a batch.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct dg_write_item {
    /// The global to write.
    pub global: *const dg_global,
    /// The first byte of it to write.
    pub offset: usize,
    /// The bytes.
    pub source: *const c_void,
    /// Their number.
    pub size: usize,
}

/// One read of a batch.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct dg_read_item {
    /// The global to read.
    pub global: *const dg_global,
    /// The first byte of it to read.
    pub offset: usize,
    /// Where the bytes go.
    pub destination: *mut c_void,
    /// Their number.
    pub size: usize,
}

/// Comes before the other side's pointer is looked at, so that a wild size is out of bounds.
#[inline]
pub(super) unsafe fn span<'a>(
    global: *const dg_global,
    direction: Direction,
    offset: usize,
    size: usize,
) -> Result<Span<'a>> {
    unsafe { borrow(global, "global")? }.0.target().checked_span(direction, offset, 1, size)
}

/// The body of a copy that gives an optional event.
#[inline]
unsafe fn enqueue(
    queue: *const dg_queue,
    event: *mut *mut dg_event,
    copy: impl FnOnce(&Queue) -> Result<Event>,
) -> dg_status {
    call(|| unsafe { optional_out(event).give(dg_event(copy(&borrow(queue, "queue")?.0)?)) })
}

/// Enqueues a write of `size` bytes at byte `offset`. It does not wait for the work already on the
/// queue, and is done with `source` when it returns. `event` is optional, here and in every copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_write(
    queue: *const dg_queue,
    global: *const dg_global,
    offset: usize,
    source: *const c_void,
    size: usize,
    event: *mut *mut dg_event,
) -> dg_status {
    unsafe {
        enqueue(queue, event, |queue| {
            queue.write_span(
                span(global, Write, offset, size)?,
                Source::Borrowed(bytes(source, size, "source")?),
            )
        })
    }
}

/// Writes, and blocks until the bytes are on the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_write_blocking(
    queue: *const dg_queue,
    global: *const dg_global,
    offset: usize,
    source: *const c_void,
    size: usize,
) -> dg_status {
    call(|| unsafe {
        let (queue, span) = (&borrow(queue, "queue")?.0, span(global, Write, offset, size)?);
        queue.write_span_blocking(span, bytes(source, size, "source")?)
    })
}

/// Reads, and blocks until the bytes have arrived.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_read(
    queue: *const dg_queue,
    global: *const dg_global,
    offset: usize,
    destination: *mut c_void,
    size: usize,
) -> dg_status {
    call(|| unsafe {
        let (queue, span) = (&borrow(queue, "queue")?.0, span(global, Read, offset, size)?);
        queue.read_span(span, bytes_mut(destination, size, "destination")?)
    })
}

/// Enqueues a write straight from the caller's memory, which must stay valid and unchanged from
/// the call until the write has ended; if it is captured, for as long as the graph can run.
/// On CUDA it can block behind the queue unless the memory is pinned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_write_async(
    queue: *const dg_queue,
    global: *const dg_global,
    offset: usize,
    source: *const c_void,
    size: usize,
    event: *mut *mut dg_event,
) -> dg_status {
    unsafe {
        enqueue(queue, event, |queue| {
            let span = span(global, Write, offset, size)?;
            let source = Endpoint::Host(start(source.cast(), size, "source")?);
            queue.copy_with_memory(span, Write, source)
        })
    }
}

/// Enqueues a read straight into the caller's memory, which must stay valid and untouched until
/// the read has ended. On CUDA it blocks behind the queue unless the memory is pinned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_read_async(
    queue: *const dg_queue,
    global: *const dg_global,
    offset: usize,
    destination: *mut c_void,
    size: usize,
    event: *mut *mut dg_event,
) -> dg_status {
    unsafe {
        enqueue(queue, event, |queue| {
            let span = span(global, Read, offset, size)?;
            let destination = start(destination.cast::<u8>(), size, "destination")?;
            queue.copy_with_memory(span, Read, Endpoint::Host(destination))
        })
    }
}

fn device_memory(address: u64, size: usize, what: &str) -> Result<Endpoint> {
    start(std::ptr::without_provenance::<u8>(address as usize), size, what)?;
    Ok(Endpoint::Device(address, Memory::DEVICE))
}

/// Enqueues a write from device memory of the queue's context. That memory lies outside the global,
/// and stays valid until the write has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_write_from_device(
    queue: *const dg_queue,
    global: *const dg_global,
    offset: usize,
    source: u64,
    size: usize,
    event: *mut *mut dg_event,
) -> dg_status {
    unsafe {
        enqueue(queue, event, |queue| {
            let span = span(global, Write, offset, size)?;
            queue.copy_with_memory(span, Write, device_memory(source, size, "source")?)
        })
    }
}

/// Enqueues a read to device memory, with the rules of `dg_write_from_device`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_read_to_device(
    queue: *const dg_queue,
    global: *const dg_global,
    offset: usize,
    destination: u64,
    size: usize,
    event: *mut *mut dg_event,
) -> dg_status {
    unsafe {
        enqueue(queue, event, |queue| {
            let span = span(global, Read, offset, size)?;
            queue.copy_with_memory(span, Read, device_memory(destination, size, "destination")?)
        })
    }
}

/// Enqueues a copy between two globals on the queue's device. The ranges may overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_copy(
    queue: *const dg_queue,
    to: *const dg_global,
    to_offset: usize,
    from: *const dg_global,
    from_offset: usize,
    size: usize,
    event: *mut *mut dg_event,
) -> dg_status {
    unsafe {
        enqueue(queue, event, |queue| {
            let from = span(from, Read, from_offset, size)?;
            queue.copy_span(from, span(to, Write, to_offset, size)?)
        })
    }
}

/// Copies a global's value from the (device, context) of `from` to that of `to`, in order on both
/// queues; the event is of `to`. Unless it can go peer to peer, it blocks until the value is read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_copy_between(
    to: *const dg_queue,
    from: *const dg_queue,
    global: *const dg_global,
    event: *mut *mut dg_event,
) -> dg_status {
    unsafe {
        enqueue(to, event, |to| {
            borrow(global, "global")?.0.copy_between(&borrow(from, "from")?.0, to)
        })
    }
}

/// Enqueues many writes as one operation, with the result of doing them in order. If one is
/// refused, none is enqueued. It is done with the sources when it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_write_batch(
    queue: *const dg_queue,
    items: *const dg_write_item,
    count: usize,
    event: *mut *mut dg_event,
) -> dg_status {
    unsafe {
        enqueue(queue, event, |queue| {
            write_items(queue, Dependencies::default(), array(items, count, "items")?)
        })
    }
}

#[inline]
pub(super) unsafe fn write_items(
    queue: &Queue,
    dependencies: Dependencies<'_>,
    items: &[dg_write_item],
) -> Result<Event> {
    let mut writes = SmallVec::<_, INLINE_COPIES>::new();
    for &dg_write_item { global, offset, source, size } in items {
        let span = unsafe { span(global, Write, offset, size) }?;
        writes.push(transfer::Write { span, bytes: unsafe { bytes(source, size, "source") }? });
    }
    queue.write_spans(dependencies, &writes)
}

/// Does many reads as one operation, and blocks until all have arrived. Destinations that overlap
/// each other are `DG_INVALID_ARGUMENT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_read_batch(
    queue: *const dg_queue,
    items: *const dg_read_item,
    count: usize,
) -> dg_status {
    call(|| unsafe {
        let (queue, items) = (&borrow(queue, "queue")?.0, array(items, count, "items")?);
        read_items(items, |spans, destinations| {
            queue.read_spans(Dependencies::default(), spans, destinations)
        })
    })
}

/// Checks the items, and passes their spans and destinations to `read`.
#[inline]
pub(super) unsafe fn read_items(
    items: &[dg_read_item],
    read: impl FnOnce(&[Span<'_>], &mut [&mut [u8]]) -> Result<()>,
) -> Result<()> {
    unsafe {
        let span_of = |item: &dg_read_item| span(item.global, Read, item.offset, item.size);
        if overlap(items) {
            items.iter().try_for_each(|item| span_of(item).map(drop))?;
            return Err(error!(InvalidArgument, "two reads have overlapping destinations"));
        }
        let (mut spans, mut destinations) =
            (SmallVec::<_, INLINE_COPIES>::new(), SmallVec::<_, INLINE_COPIES>::new());
        for item in items {
            spans.push(span_of(item)?);
            destinations.push(bytes_mut(item.destination, item.size, "destination")?);
        }
        read(&spans, &mut destinations)
    }
}

fn overlap(items: &[dg_read_item]) -> bool {
    let filled = items.iter().filter(|item| item.size > 0);
    let ranges = filled.map(|item| (item.destination.addr(), item.size));
    let is_before = |a: &(usize, usize), b: &(usize, usize)| a.0.saturating_add(a.1) <= b.0;
    if ranges.clone().is_sorted_by(is_before) {
        return false;
    }
    let mut ranges: SmallVec<_, INLINE_COPIES> = ranges.collect();
    ranges.sort_unstable();
    !ranges.is_sorted_by(is_before)
}
