//! Orders a plain copy against exclusive uses. `instance::hazard` describes the protocol.

use std::sync::atomic::Ordering::Relaxed;

use super::exclusive::{self, sort_into_lock_order};
use super::locate::TransferScope;
use crate::backend::Transfer;
use crate::error::Result;
use crate::instance::{HazardGuard, HazardTracker};
use crate::queue::{CommandEncoder, CopyLog, LoggedCopy, PooledEvent, QueueId};
use crate::sync::{MutexGuard, rank};

/// The right to enqueue a plain copy of some instances.
struct CopyOrder<'a> {
    log: MutexGuard<'a, CopyLog, rank::CopyLog>,
    tracked: Vec<HazardGuard<'a>>,
}

/// An encoder that is ordered by events alone has an id of its own.
#[inline(always)]
fn get_section_queue(scope: TransferScope<'_>, encoder: &CommandEncoder<'_>) -> QueueId {
    if encoder.is_unordered() { scope.queue.id() } else { encoder.queue_id() }
}

impl<'a> CopyOrder<'a> {
    /// Orders the encoder after the exclusive uses so far, and holds off new ones.
    #[inline(always)]
    fn acquire(
        scope: TransferScope<'a>,
        encoder: &mut CommandEncoder<'_>,
        hazards: &[&'a HazardTracker],
    ) -> Result<Self> {
        let is_exclusive = exclusive::check_covers(get_section_queue(scope, encoder), hazards)?;
        let mut log = scope.queue.log.lock();
        log.sweep(encoder.driver(), drop)?;
        if is_exclusive
            || !hazards.iter().fold(false, |any, each| any | each.note_copy(scope.queue.bit))
        {
            return Ok(Self { log, tracked: Vec::new() });
        }
        drop(log);
        Self::acquire_tracked(scope, encoder, hazards)
    }

    #[cold]
    fn acquire_tracked(
        scope: TransferScope<'a>,
        encoder: &mut CommandEncoder<'_>,
        hazards: &[&'a HazardTracker],
    ) -> Result<Self> {
        let list_tracked =
            || sort_into_lock_order(hazards.iter().copied().filter(|each| each.is_tracked()));
        loop {
            let mut tracked: Vec<_> = list_tracked().into_iter().map(HazardTracker::lock).collect();
            let log = scope.queue.log.lock();
            // Hazards are locked before logs, so an instance that became tracked means starting again.
            if list_tracked().len() == tracked.len() {
                for state in &mut tracked {
                    state.copies.sweep(encoder.driver(), drop)?;
                    state
                        .exclusive
                        .iter()
                        .try_for_each(|(event, queue)| encoder.wait_for_queue(*queue, event))?;
                }
                return Ok(Self { log, tracked });
            }
        }
    }

    /// Runs `enqueue`, and records its event for later exclusive uses.
    #[inline(always)]
    fn submit<'g>(
        mut self,
        encoder: &mut CommandEncoder<'g>,
        enqueue: impl FnOnce(&mut CommandEncoder<'g>) -> Result<()>,
    ) -> Result<PooledEvent> {
        let queue = encoder.queue_id();
        // No earlier event is implied by that of a copy that is ordered by events alone.
        let searched_count = if encoder.is_unordered() { 0 } else { usize::MAX };
        let mut entries = self.log.entries.iter_mut().take(searched_count);
        let submitted = match entries.find(|(_, copy)| copy.queue == queue) {
            Some((event, copy)) => {
                let mut earlier = std::mem::take(&mut copy.sources);
                // SAFETY: the encoder's own buffer is swapped back below, and the log's returns to the
                // log, which keeps it until `event` is complete.
                unsafe { encoder.swap_sources(&mut earlier) };
                let submitted = enqueue(encoder)
                    .and_then(|()| encoder.submit_over(event))
                    .map(|()| event.clone());
                // SAFETY: as above. After an error, the encoder's work is waited for below.
                unsafe { encoder.swap_sources(&mut earlier) };
                copy.sources = earlier;
                submitted
            }
            None => {
                let submitted = enqueue(encoder).and_then(|()| encoder.submit());
                submitted.inspect(|event| {
                    self.log.push(event.clone(), LoggedCopy { queue, sources: Vec::new() })
                })
            }
        };
        match &submitted {
            Ok(event) => {
                self.tracked.iter_mut().for_each(|state| state.set_last_copy(queue, event.clone()))
            }
            // A part may have been enqueued, and it must not land inside a later exclusive use.
            Err(_) if encoder.has_unsubmitted_work() => _ = encoder.wait_after_error(),
            Err(_) => {}
        }
        submitted
    }
}

/// Enqueues a plain copy, and returns its event; none during a capture.
#[inline(always)]
pub(super) fn enqueue_copy<'a, 'g>(
    scope: TransferScope<'a>,
    encoder: &mut CommandEncoder<'g>,
    hazards: &[&'a HazardTracker],
    enqueue: impl FnOnce(&mut CommandEncoder<'g>) -> Result<()>,
) -> Result<Option<PooledEvent>> {
    if encoder.is_capturing() {
        return enqueue(encoder).and_then(|()| encoder.submit_without_event()).map(|()| None);
    }
    CopyOrder::acquire(scope, encoder, hazards)?.submit(encoder, enqueue).map(Some)
}

/// Enqueues a plain copy with no event, unless an exclusive use needs one.
///
/// # Safety
/// As for `CommandEncoder::transfer_without_event`.
#[inline]
pub(super) unsafe fn enqueue_unlogged_copy<'a>(
    scope: TransferScope<'a>,
    encoder: &mut CommandEncoder<'_>,
    hazards: &[&'a HazardTracker],
    transfer: Transfer,
) -> Result<()> {
    let order = CopyOrder::acquire(scope, encoder, hazards)?;
    // The end of another thread's queue, or of one that captures, could not be recorded later.
    let needs_event = !order.tracked.is_empty()
        || scope.queue.native.per_thread
        || encoder.driver().backend.graphs().is_some();
    // SAFETY: the caller's promise.
    unsafe {
        if needs_event {
            let Transfer { to, from, len, .. } = transfer;
            return order
                .submit(encoder, |encoder| encoder.transfer(to, from, len, false))
                .map(drop);
        }
        scope.queue.has_unlogged_copies.store(true, Relaxed);
        encoder.transfer_without_event(&transfer)
    }
}

/// Runs a copy that blocks the host. It first waits for the queue with nothing locked, so that other
/// threads wait for the copy alone and not for the device.
pub(super) fn run_blocking_copy<'a, 'g>(
    scope: TransferScope<'a>,
    encoder: &mut CommandEncoder<'g>,
    hazards: &[&'a HazardTracker],
    copy: impl FnOnce(&mut CommandEncoder<'g>) -> Result<()>,
) -> Result<()> {
    drop(CopyOrder::acquire(scope, encoder, hazards)?);
    if !encoder.is_queue_idle(std::time::Duration::ZERO)? {
        encoder.submit_and_wait()?;
    }
    let _order = CopyOrder::acquire(scope, encoder, hazards)?;
    copy(encoder)
}
