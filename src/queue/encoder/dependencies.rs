//! Ordering by events alone, for event-based calls on an out-of-order queue.
//!
//! Each operation waits for the events that the encoder has been given since the last one, and for
//! that last one. So its event stands for all of the call's work, and the queue gets no barrier.

use super::{CommandEncoder, Progress, QueueKind};
use crate::backend::{RawEvent, Submission, Transfer};
use crate::error::{Result, error};
use crate::queue::event::PooledEvent;
use crate::queue::known::QueueId;

impl CommandEncoder<'_> {
    /// Makes a new encoder order its work by events alone, if its queue is out of order and the
    /// back end takes wait lists.
    #[inline]
    pub fn use_wait_lists(&mut self) -> Result<()> {
        self.refuse_capture("an event-based call")?;
        if self.kind == QueueKind::OutOfOrder && self.driver.info.copies_take_events {
            // Being on this queue no longer orders other work after this encoder's.
            (self.kind, self.queue_id) = (QueueKind::Unordered, QueueId::unique());
        }
        Ok(())
    }

    #[inline(always)]
    pub fn is_unordered(&self) -> bool {
        self.kind == QueueKind::Unordered
    }

    /// Enqueues the call's last operation, a copy whose event nobody needs.
    ///
    /// # Safety
    /// As for `transfer`. The copy is not empty, and uses nothing that the encoder retains.
    #[inline]
    pub unsafe fn transfer_without_event(&mut self, transfer: &Transfer) -> Result<()> {
        let driver = self.driver;
        // SAFETY: the caller's promise.
        let copy = |submission: Submission<'_>| unsafe { driver.copy(submission, transfer) };
        match self.kind {
            QueueKind::Unordered => self.with_wait_list(|encoder, wait_list| {
                copy(Submission { wait_list, ..encoder.queue.into() })
            }),
            _ => self.enqueue(copy).and_then(|()| self.submit_without_event()),
        }
    }

    fn get_last_event(&self) -> Option<&PooledEvent> {
        match &self.progress {
            Progress::Returned(event) | Progress::Recorded(event) => Some(event),
            Progress::Complete | Progress::Unrecorded => None,
        }
    }

    #[inline]
    fn with_wait_list<T>(
        &mut self,
        enqueue: impl FnOnce(&Self, &[RawEvent]) -> Result<T>,
    ) -> Result<T> {
        let last = self.get_last_event().filter(|event| !event.is_seen_complete());
        let len = self.dependencies.wait_list.len();
        self.dependencies.wait_list.extend(last.map(PooledEvent::raw));
        let result = enqueue(self, &self.dependencies.wait_list);
        // After an error, another route may be tried.
        self.dependencies.wait_list.truncate(if result.is_ok() { 0 } else { len });
        result
    }

    #[inline]
    pub(super) fn enqueue_unordered(
        &mut self,
        operation: impl FnOnce(Submission<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut operation = Some(operation);
        let event = self.with_wait_list(|encoder, wait_list| {
            encoder.queues.events.record_with(encoder.driver, &mut |event| {
                let submission = Submission { queue: encoder.queue, wait_list, event: Some(event) };
                operation.take().expect("an event is recorded once")(submission)
            })
        });
        // A fatal error may come after the operation was enqueued.
        if event.as_ref().is_err_and(|error| error.is_fatal()) {
            self.progress = Progress::Unrecorded;
        }
        self.progress = Progress::Returned(event?);
        Ok(())
    }

    /// Returns an event for all work and waits so far.
    #[inline]
    pub(super) fn join_unordered(&mut self) -> Result<PooledEvent> {
        match self.get_last_event() {
            Some(event) if self.dependencies.wait_list.is_empty() => Ok(event.clone()),
            _ => self.enqueue_join(),
        }
    }

    /// A back end has no operation that only joins events, so this copies one unused byte.
    #[cold]
    fn enqueue_join(&mut self) -> Result<PooledEvent> {
        self.driver.health.check()?;
        let memory = &self.queues.memory.devices[self.device];
        let buffer = memory.allocate_scratch(Some(self.driver), 2)?;
        let buffer =
            buffer.ok_or_else(|| error!(OutOfMemory, "cannot allocate temporary memory"))?;
        let scratch = self.retain_buffer(&buffer)?;
        self.copy(scratch.slice(0, 1), scratch.slice(1, 1))?;
        Ok(self.get_last_event().expect("the copy has an event").clone())
    }
}
