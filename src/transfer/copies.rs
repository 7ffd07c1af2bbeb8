//! Each kind of copy. Those that do not block return their event, or none during a capture.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use super::locate::{Located, TransferScope};
use super::order::{enqueue_copy, enqueue_unlogged_copy, run_blocking_copy};
use super::target::{Direction, Span};
use crate::backend::{Endpoint, Transfer};
use crate::copy::{self, ReadPlan, ReadbackBuffer, SMALL_WRITE_BYTES, Source, require_scratch};
use crate::error::{Result, allocate_zeroed};
use crate::memory::{DeviceSlice, TemporaryBuffer};
use crate::queue::{CommandEncoder, PooledEvent};

type Submitted = Result<Option<PooledEvent>>;

/// Orders the encoder after the events that a batch depends on.
type Dependencies<'a, 'g> = &'a dyn Fn(&mut CommandEncoder<'g>) -> Result<()>;

/// One write of a batch.
#[derive(Clone, Copy)]
pub(crate) struct Write<'a> {
    pub span: Span<'a>,
    pub bytes: &'a [u8],
}

#[inline(always)]
fn copy_one<'g>(
    scope: TransferScope<'_>,
    encoder: &mut CommandEncoder<'g>,
    span: Span<'_>,
    enqueue: impl FnOnce(&mut CommandEncoder<'g>, DeviceSlice<'g>) -> Result<()>,
) -> Submitted {
    let (slice, hazards) = scope.locate_one(encoder, span)?;
    enqueue_copy(scope, encoder, &[hazards], |encoder| enqueue(encoder, slice))
}

/// Like `copy_one`, for a copy to `span`, which may have several targets.
#[inline(always)]
fn write_one<'g>(
    scope: TransferScope<'_>,
    encoder: &mut CommandEncoder<'g>,
    span: Span<'_>,
    enqueue: impl FnOnce(&mut CommandEncoder<'g>, &[DeviceSlice<'g>]) -> Result<()>,
) -> Submitted {
    copy_one(scope, encoder, span, |encoder, to| scope.write_targets(encoder, (span, to), enqueue))
}

#[inline(always)]
pub(crate) fn write(
    scope: TransferScope<'_>,
    encoder: &mut CommandEncoder<'_>,
    span: Span<'_>,
    source: Source<'_>,
) -> Submitted {
    write_one(scope, encoder, span, |encoder, targets| {
        scope.images.copier.write_all(encoder, targets, source)
    })
}

pub(crate) fn write_blocking(
    scope: TransferScope<'_>,
    encoder: &mut CommandEncoder<'_>,
    span: Span<'_>,
    bytes: &[u8],
) -> Result<()> {
    encoder.refuse_capture("a blocking write")?;
    if bytes.len() <= SMALL_WRITE_BYTES {
        return write(scope, encoder, span, Source::Borrowed(bytes))?
            .map_or(Ok(()), |event| event.wait(encoder.driver()));
    }
    let (to, hazards) = scope.locate_one(encoder, span)?;
    run_blocking_copy(scope, encoder, &[hazards], |encoder| {
        scope.images.copier.upload(encoder, to, bytes)
    })
}

#[inline]
pub(crate) fn write_batch<'g>(
    scope: TransferScope<'_>,
    encoder: &mut CommandEncoder<'g>,
    wait_for_dependencies: Dependencies<'_, 'g>,
    writes: &[Write<'_>],
) -> Submitted {
    let located = &mut Located::<64>::default();
    scope.locate(encoder, writes.iter().map(|write| write.span), located)?;
    wait_for_dependencies(encoder)?;
    enqueue_copy(scope, encoder, &located.hazards, |encoder| {
        if writes.iter().any(|write| write.span.record.is_constant) {
            return write_batch_with_constants(scope, encoder, writes, located);
        }
        let get_instance = |index: usize| std::ptr::from_ref(located.hazards[index]).addr();
        let (copier, get_bytes) = (&*scope.images.copier, |index: usize| writes[index].bytes);
        copy::write_batch(copier, encoder, &located.slices, get_bytes, get_instance)
    })
}

/// Writes the other globals as a batch, and then each constant.
#[inline(never)]
fn write_batch_with_constants<'g>(
    scope: TransferScope<'_>,
    encoder: &mut CommandEncoder<'g>,
    writes: &[Write<'_>],
    located: &Located<'_, 'g, 64>,
) -> Result<()> {
    let (constants, others): (Vec<_>, Vec<_>) =
        (0..writes.len()).partition(|&index| writes[index].span.record.is_constant);
    let slices: Vec<_> = others.iter().map(|&index| located.slices[index]).collect();
    let get_instance = |index: usize| std::ptr::from_ref(located.hazards[others[index]]).addr();
    let (copier, get_bytes) = (&*scope.images.copier, |index: usize| writes[others[index]].bytes);
    copy::write_batch(copier, encoder, &slices, get_bytes, get_instance)?;
    constants.into_iter().try_for_each(|index| {
        let Write { span, bytes } = writes[index];
        scope.write_targets(encoder, (span, located.slices[index]), |encoder, targets| {
            copier.write_all(encoder, targets, Source::Borrowed(bytes))
        })
    })
}

/// Blocks until each of `destinations` holds the bytes of its span.
#[inline]
pub(crate) fn read_batch<'g>(
    scope: TransferScope<'_>,
    encoder: &mut CommandEncoder<'g>,
    wait_for_dependencies: Dependencies<'_, 'g>,
    spans: &[Span<'_>],
    destinations: &mut [&mut [u8]],
) -> Result<()> {
    encoder.refuse_capture("a read")?;
    let (copier, located) = (&*scope.images.copier, &mut Located::<8>::default());
    scope.locate(encoder, spans.iter().copied(), located)?;
    wait_for_dependencies(encoder)?;
    let plan = ReadPlan::new(&located.slices);
    let Some(mut buffer) = plan.allocate_buffer(copier, encoder)? else {
        return run_blocking_copy(scope, encoder, &located.hazards, |encoder| {
            plan.read_blocking(copier, encoder, destinations)
        });
    };
    let event = enqueue_copy(scope, encoder, &located.hazards, |encoder| {
        plan.enqueue(copier, encoder, &buffer)
    })?;
    event.map_or(Ok(()), |event| event.wait(encoder.driver()))?;
    // SAFETY: the reads have ended.
    unsafe { plan.distribute(&mut buffer, destinations) };
    Ok(())
}

/// Enqueues a read to `destination`, or to the intermediate buffer that it returns.
pub(crate) fn read_async<E: Pod + Send>(
    scope: TransferScope<'_>,
    encoder: &mut CommandEncoder<'_>,
    span: Span<'_>,
    destination: &ReadbackBuffer<E>,
) -> Result<(Option<PooledEvent>, Option<TemporaryBuffer>)> {
    encoder.refuse_capture("a read")?;
    let (copier, (from, hazards)) = (&*scope.images.copier, scope.locate_one(encoder, span)?);
    let intermediate = ReadbackBuffer::<E>::allocate_intermediate(copier, encoder, span.len)?;
    let temporary = intermediate.clone().map(ReadbackBuffer::Temporary);
    let buffer = temporary.as_ref().unwrap_or(destination);
    Ok((
        enqueue_copy(scope, encoder, &[hazards], |encoder| {
            buffer.enqueue_reads(copier, encoder, [from])
        })?,
        intermediate,
    ))
}

/// An enqueued batch of reads.
pub(crate) struct BatchRead {
    pub event: Option<PooledEvent>,
    pub destination: ReadbackBuffer<u8>,
    /// If there is one, the bytes arrive here in place of `destination`.
    pub intermediate: Option<TemporaryBuffer>,
    /// Where the bytes of each span lie in the buffer.
    pub ranges: Vec<Range<usize>>,
}

pub(crate) fn read_batch_async(
    scope: TransferScope<'_>,
    encoder: &mut CommandEncoder<'_>,
    spans: &[Span<'_>],
) -> Result<BatchRead> {
    encoder.refuse_capture("a read")?;
    let (copier, located) = (&*scope.images.copier, &mut Located::<8>::default());
    scope.locate(encoder, spans.iter().copied(), located)?;
    let plan = ReadPlan::new(&located.slices);
    let (len, ranges) = plan.lay_out_buffer(&located.slices);
    let destination = ReadbackBuffer::from_vec(allocate_zeroed(len)?);
    let intermediate = ReadbackBuffer::<u8>::allocate_intermediate(copier, encoder, len)?;
    let temporary = intermediate.clone().map(ReadbackBuffer::Temporary);
    let event = enqueue_copy(scope, encoder, &located.hazards, |encoder| {
        plan.enqueue(copier, encoder, temporary.as_ref().unwrap_or(&destination))
    })?;
    Ok(BatchRead { event, destination, intermediate, ranges })
}

/// Zeroes a span of an instance that is not a constant's.
pub(crate) fn zero(
    scope: TransferScope<'_>,
    encoder: &mut CommandEncoder<'_>,
    span: Span<'_>,
) -> Submitted {
    copy_one(scope, encoder, span, |encoder, slice| scope.images.copier.zero(encoder, slice))
}

/// Copies between two spans of one length. They may overlap.
pub(crate) fn copy_within(
    scope: TransferScope<'_>,
    encoder: &mut CommandEncoder<'_>,
    source: Span<'_>,
    target: Span<'_>,
) -> Submitted {
    let (copier, located) = (&*scope.images.copier, &mut Located::<2>::default());
    scope.locate(encoder, [source, target].into_iter(), located)?;
    let (from, to) = (located.slices[0], located.slices[1]);
    enqueue_copy(scope, encoder, &located.hazards, |encoder| {
        if from.address() == to.address() {
            return Ok(());
        }
        let mut from = from;
        let is_same = Arc::ptr_eq(source.record, target.record);
        // A constant's two spans may have been located in different replicas.
        if (from.end() > to.address() && to.end() > from.address())
            || (is_same && source.offset.abs_diff(target.offset) < source.len)
        {
            encoder
                .refuse_capture("a copy that overlaps itself")
                .map_err(|error| target.record.annotate(error))?;
            let scratch = require_scratch(encoder, from.len())?;
            encoder.copy(scratch, std::mem::replace(&mut from, scratch))?;
        }
        scope.write_targets(encoder, (target, to), |encoder, targets| {
            targets.iter().try_for_each(|&to| copier.copy(encoder, to, from))
        })
    })
}

/// Copies between a span and the caller's memory.
///
/// # Safety
/// `other` is outside the span, and is valid for its length until the event completes.
pub(crate) unsafe fn copy_with_memory(
    scope: TransferScope<'_>,
    encoder: &mut CommandEncoder<'_>,
    span: Span<'_>,
    (direction, other): (Direction, Endpoint),
) -> Submitted {
    // SAFETY: the caller's promise.
    unsafe {
        copy_spans_with_memory(scope, encoder, &|_| Ok(()), (&[(span, other)], direction), true)
    }
}

/// Copies between spans and the caller's memory. Unless `needs_event`, it may return no event.
///
/// # Safety
/// Each endpoint is outside its span, and is valid for its length until the copies have ended.
#[inline]
pub(crate) unsafe fn copy_spans_with_memory<'g>(
    scope: TransferScope<'_>,
    encoder: &mut CommandEncoder<'g>,
    wait_for_dependencies: Dependencies<'_, 'g>,
    (copies, direction): (&[(Span<'_>, Endpoint)], Direction),
    needs_event: bool,
) -> Submitted {
    let located = &mut Located::<1>::default();
    scope.locate(encoder, copies.iter().map(|&(span, _)| span), located)?;
    wait_for_dependencies(encoder)?;
    let describe = |global: DeviceSlice<'_>, other| {
        let (to, from) = match direction {
            Direction::Read => (other, global.endpoint()),
            Direction::Write => (global.endpoint(), other),
        };
        Transfer { to, from, len: global.len(), blocking: false }
    };
    if let (&[(span, other)], false) = (copies, needs_event)
        && span.len > 0
        && !span.record.is_constant
    {
        let transfer = describe(located.slices[0], other);
        // SAFETY: the caller's promise.
        return unsafe { enqueue_unlogged_copy(scope, encoder, &located.hazards, transfer) }
            .map(|()| None);
    }
    enqueue_copy(scope, encoder, &located.hazards, |encoder| {
        copies.iter().zip(&located.slices).try_for_each(|(&(span, other), &slice)| {
            let enqueue = |encoder: &mut CommandEncoder<'g>, slices: &[DeviceSlice<'g>]| {
                slices.iter().try_for_each(|&slice| {
                    let Transfer { to, from, len, .. } = describe(slice, other);
                    // SAFETY: the caller's promise.
                    unsafe { encoder.transfer(to, from, len, false) }
                })
            };
            match direction {
                Direction::Read => enqueue(encoder, &[slice]),
                Direction::Write => scope.write_targets(encoder, (span, slice), enqueue),
            }
        })
    })
}

/// The first half of a copy between contexts, which takes a snapshot so that the two globals are
/// never locked at the same time.
pub(crate) fn copy_to_buffer(
    scope: TransferScope<'_>,
    encoder: &mut CommandEncoder<'_>,
    span: Span<'_>,
    buffer: &TemporaryBuffer,
) -> Submitted {
    copy_one(scope, encoder, span, |encoder, from| {
        encoder.retain_buffer(buffer).and_then(|to| encoder.copy(to, from))
    })
}

/// The second half, after `snapshot_event` of the context whose handle is `peer`.
///
/// # Safety
/// That context is a peer with a call in progress, and keeps `snapshot` until the copy has ended.
pub(crate) unsafe fn copy_from_peer(
    scope: TransferScope<'_>,
    encoder: &mut CommandEncoder<'_>,
    span: Span<'_>,
    (peer, snapshot, snapshot_event): (usize, &TemporaryBuffer, &PooledEvent),
) -> Submitted {
    // SAFETY: the caller's promise.
    write_one(scope, encoder, span, |encoder, targets| unsafe {
        let (driver, from) =
            (encoder.driver(), snapshot.as_device_slice().slice(0, span.len).endpoint());
        encoder.wait_for_raw(snapshot_event.raw())?;
        targets.iter().try_for_each(|to| {
            let transfer = Transfer { to: to.endpoint(), from, len: span.len, blocking: false };
            encoder.enqueue(|submission| driver.copy_peer(submission, peer, &transfer))
        })
    })
}
