//! Copies from one (device, context) to another.

use std::sync::Arc;

use crate::context::{Event, Queue};
use crate::copy::{Source, allocate_scratch};
use crate::error::{Result, allocate_zeroed};
use crate::queue::OwnedBytes;
use crate::transfer::{Span, copy_from_peer, copy_to_buffer};

/// Bounds the host memory of a copy between contexts that cannot reach each other.
const MAX_RELAY_BYTES: usize = 64 << 20;

type Side<'a> = (&'a Queue, Span<'a>);

/// Returns an event of the target's queue.
pub(super) fn copy_between(source: Side<'_>, target: Side<'_>) -> Result<Event> {
    let [from, to] = [source.0, target.0].map(|queue| &queue.state().driver);
    let are_peers = from.info.name == to.info.name
        && [from, to].iter().all(|driver| driver.backend.peer_copies().is_some());
    // Each context is made current once, whichever way the bytes go.
    let copied = source.0.context().scope(|| {
        let copied =
            if are_peers && source.1.len > 0 { copy_peer_to_peer(source, target)? } else { None };
        copied.map_or_else(|| relay_through_host(source, target), Ok)
    });
    copied.flatten().map_err(|error| source.1.record.annotate(error))
}

/// Returns `None` if the bytes must go through the host instead.
fn copy_peer_to_peer(
    (from_queue, from): Side<'_>,
    (to_queue, to): Side<'_>,
) -> Result<Option<Event>> {
    from_queue.run(|scope, source| {
        source.refuse_capture("a copy between contexts")?;
        let Some(snapshot) = allocate_scratch(source, from.len)? else { return Ok(None) };
        let Some(taken) = copy_to_buffer(scope, source, from, &snapshot)? else { return Ok(None) };
        // The target's event is used after its call, and must outlive that use.
        let _target_call = to_queue.state().driver.begin_call()?;
        let peer = (source.driver().info.handle, &snapshot, &taken);
        let arrived = to_queue.run(|scope, target| {
            target.refuse_capture("a copy between contexts")?;
            // SAFETY: the source's call is in progress, and its queue retains the snapshot below.
            unsafe { copy_from_peer(scope, target, to, peer) }.or_else(|error| error.fall_back())
        })?;
        let Some(arrived) = arrived else { return Ok(None) };
        // The source's queue waits too, so that its teardown cannot free the snapshot early.
        // SAFETY: the event is a peer's, whose call is in progress.
        let retained = unsafe { source.wait_for_raw(arrived.raw()) }.and_then(|()| source.submit());
        let event = Event::new(to_queue, Some(arrived));
        retained.map(drop).or_else(|error| event.wait().and(Err(error)))?;
        Ok(Some(event))
    })
}

fn relay_through_host((from_queue, from): Side<'_>, (to_queue, to): Side<'_>) -> Result<Event> {
    let (mut buffer, mut copied_len) = (allocate_zeroed(from.len.min(MAX_RELAY_BYTES))?, 0);
    loop {
        let len = buffer.len().min(from.len - copied_len);
        let [source, target] =
            [from, to].map(|span| Span { offset: span.offset + copied_len, len, ..span });
        from_queue.read_span(source, &mut buffer[..len])?;
        copied_len += len;
        if copied_len == from.len {
            buffer.truncate(len);
            return to_queue.write_span(target, Source::Owned(&(Arc::new(buffer) as OwnedBytes)));
        }
        to_queue.write_span_blocking(target, &buffer)?;
    }
}
