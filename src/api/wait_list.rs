//! The event-based calls, for a runtime that orders its work with native events.

use super::batch::{ReadBatch, WriteBatch};
use super::event::Dependencies;
use super::global::Global;
use super::image::Prepared;
use super::value::access::{Readable, Writable};
use crate::backend::{Endpoint, RawEvent};
use crate::context::{Event, Image, Queue};
use crate::error::Result;
use crate::transfer::{Direction, Span};

/// A queue, and native events for the next call on it to wait for. See [`Queue::wait_list`].
///
/// On an out-of-order queue these calls enqueue no barrier: their work depends only on the wait
/// list, on initialisation and on exclusive uses. That needs a back end whose
/// [copies take events](crate::backend::Info::copies_take_events). Initialisation never depends on
/// the wait list. Graph capture is refused.
#[derive(Clone, Copy, Debug)]
pub struct WaitList<'a> {
    pub(crate) queue: &'a Queue,
    events: &'a [RawEvent],
}

impl Queue {
    /// Starts an event-based call.
    ///
    /// ```
    /// # use device_global::{backend::Endpoint, device_global, host};
    /// device_global! { static ROUND: u32; }
    /// # let context = host::attach(&host::NativeContext::new(1))?;
    /// # let queue = context.create_queue(0)?;
    /// let mut round = 0_u32;
    /// // SAFETY: `written` keeps its native event alive, and `round` outlasts the read.
    /// unsafe {
    ///     let written = queue.wait_list(&[]).writes().write(&ROUND, &7).submit()?;
    ///     let destination = Endpoint::Host((&raw mut round).cast());
    ///     let read = queue.wait_list(&[written.raw()?]).read(&ROUND, 0, destination, 4, true)?;
    ///     read.map_or(Ok(()), |event| event.wait())?;
    /// }
    /// assert_eq!(round, 7);
    /// # Ok::<(), device_global::Error>(())
    /// ```
    ///
    /// # Safety
    /// The events are of this queue's context, and stay alive while the result is used.
    #[inline]
    pub unsafe fn wait_list<'a>(&'a self, events: &'a [RawEvent]) -> WaitList<'a> {
        WaitList { queue: self, events }
    }
}

impl<'a> WaitList<'a> {
    /// Enqueues a write of `len` bytes at byte `offset`, which reads `source` when it runs. Unless
    /// `needs_event`, it returns no event and records none that the library does not need.
    ///
    /// # Safety
    /// `source` is outside the global, and is valid for `len` bytes until the write has ended.
    #[inline]
    pub unsafe fn write<T: ?Sized, A: Writable>(
        self,
        global: &Global<T, A>,
        offset: usize,
        source: Endpoint,
        len: usize,
        needs_event: bool,
    ) -> Result<Option<Event>> {
        let span = global.target.checked_span(Direction::Write, offset, 1, len)?;
        // SAFETY: the caller's promise.
        unsafe { self.copy_with_memory(span, (Direction::Write, source), needs_event) }
    }

    /// Like [`write`](Self::write), in the other direction.
    ///
    /// # Safety
    /// `destination` is outside the global, and is valid and unused until the read has ended.
    #[inline]
    pub unsafe fn read<T: ?Sized, A: Readable>(
        self,
        global: &Global<T, A>,
        offset: usize,
        destination: Endpoint,
        len: usize,
        needs_event: bool,
    ) -> Result<Option<Event>> {
        let span = global.target.checked_span(Direction::Read, offset, 1, len)?;
        // SAFETY: the caller's promise.
        unsafe { self.copy_with_memory(span, (Direction::Read, destination), needs_event) }
    }

    /// Starts a batch of writes. It copies its sources when it is submitted.
    #[must_use = "nothing is written until `submit`"]
    pub fn writes(self) -> WriteBatch<'a> {
        WriteBatch::new(self.queue, Some(self.events))
    }

    /// Starts a batch of reads.
    #[must_use = "nothing is read until `wait` or `submit`"]
    pub fn reads(self) -> ReadBatch<'a> {
        ReadBatch::new(self.queue, Some(self.events))
    }

    /// Like [`Image::prepare`], but also returns the wait list for the launch: this one, and the
    /// initialisation if the queue does not wait for that. It is valid while the guard is held.
    pub fn prepare(self, image: &Image) -> Result<(Prepared<'a>, Vec<RawEvent>)> {
        let (prepared, pending) = image.prepare_without_barrier(self.queue)?;
        Ok((prepared, self.events.iter().copied().chain(pending).collect()))
    }

    #[inline]
    pub(crate) fn dependencies(self) -> Dependencies<'a> {
        Dependencies { events: &[], wait_list: Some(self.events) }
    }

    /// # Safety
    /// `other` is outside `span`, and is valid for its length until the copy has ended.
    #[inline]
    pub(crate) unsafe fn copy_with_memory(
        self,
        span: Span<'_>,
        (direction, other): (Direction, Endpoint),
        needs_event: bool,
    ) -> Result<Option<Event>> {
        // SAFETY: the caller's promise.
        let event = unsafe {
            self.queue.copy_spans_with_memory(
                self.dependencies(),
                &[(span, other)],
                direction,
                needs_event,
            )
        }?;
        Ok(needs_event.then(|| Event::new(self.queue, event)))
    }
}
