//! Reads that do not block.

use std::ops::Range;
use std::pin::Pin;
use std::task::{self, Poll, ready};

use bytemuck::Pod;

use crate::context::{Event, Queue};
use crate::copy::ReadbackBuffer;
use crate::error::{Result, error, host_memory_error};
use crate::memory::TemporaryBuffer;
use crate::queue::CommandEncoder;
use crate::sync::fork::ParentOnly;
use crate::transfer::{self, Span};

/// A read in progress. Await it on any executor, or [`wait`](Self::wait).
///
/// It owns its buffer, so dropping or forgetting it is safe.
#[must_use = "the values come from `wait` or `await`"]
pub struct Pending<T> {
    event: Event,
    /// Blocks until the values have arrived. `None` once they have been taken.
    fetch: Option<Fetch<T>>,
}

type Fetch<T> = Box<dyn FnOnce(&Event) -> Result<T> + Send + Sync>;

/// The result of [`Global::read_async`](crate::Global::read_async).
pub type PendingRead<E> = Pending<Vec<E>>;

/// The bytes of several globals.
#[doc(hidden)]
#[derive(Clone, Default)]
pub struct ReadValues {
    bytes: Vec<u8>,
    ranges: Vec<Range<usize>>,
}

impl ReadValues {
    pub(super) fn get(&self, index: usize) -> &[u8] {
        &self.bytes[self.ranges[index].clone()]
    }

    pub(super) fn push(&mut self, bytes: &[u8]) -> Result<()> {
        self.bytes.try_reserve(bytes.len()).map_err(|_| host_memory_error(bytes.len()))?;
        self.ranges.push(self.bytes.len()..self.bytes.len() + bytes.len());
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }
}

/// Where the values of a read arrive.
struct Readback<E> {
    destination: ParentOnly<ReadbackBuffer<E>>,
    /// For a driver whose copies to ordinary host memory would block.
    intermediate: ParentOnly<Option<TemporaryBuffer>>,
    queue: Queue,
}

impl<E: Pod + Send> Readback<E> {
    fn fetch(mut self, event: &Event) -> Result<Vec<E>> {
        if self.intermediate.is_none() {
            return event.wait_without_reclaim().map(|()| self.destination.take_vec());
        }
        let mut values = self.destination.take_vec();
        let fetched = self.queue.context().run(|state, driver| {
            event.get_recorded()?.wait(driver)?;
            state.queues.release_seen_complete();
            let (bytes, Some(buffer)) =
                (bytemuck::cast_slice_mut(&mut values), &mut *self.intermediate)
            else {
                return Ok(());
            };
            if buffer.is_pinned() {
                // SAFETY: the read has ended.
                bytes.copy_from_slice(unsafe { buffer.as_host_bytes() });
                return Ok(());
            }
            let encoder =
                &mut CommandEncoder::auxiliary(driver, &state.queues, self.queue.device())?;
            let from = encoder.retain_buffer(buffer)?;
            state.copier.download(encoder, bytes, from)
        });
        *self.intermediate = None;
        fetched.map(|()| values).map_err(|error| self.queue.annotate(error))
    }
}

impl<E: Pod + Send + Sync> Pending<Vec<E>> {
    pub(super) fn read_elements(queue: &Queue, span: Span<'_>, buffer: Vec<E>) -> Result<Self> {
        let (destination, mut intermediate) =
            (ParentOnly::new(ReadbackBuffer::from_vec(buffer)), None);
        let event = queue.enqueue_copy(span, |scope, encoder| {
            let (event, buffer) = transfer::read_async(scope, encoder, span, &destination)?;
            intermediate = buffer;
            Ok(event)
        })?;
        let readback = Readback {
            destination,
            intermediate: ParentOnly::new(intermediate),
            queue: queue.clone(),
        };
        Ok(Self { event, fetch: Some(Box::new(|event| readback.fetch(event))) })
    }
}

impl<T> Pending<T> {
    /// Enqueues one batch of reads.
    pub(super) fn read_spans(
        queue: &Queue,
        spans: &[Span<'_>],
        decode: impl FnOnce(ReadValues) -> T + Send + Sync + 'static,
    ) -> Result<Self> {
        let transfer::BatchRead { event, destination, intermediate, ranges } =
            queue.run(|scope, encoder| transfer::read_batch_async(scope, encoder, spans))?;
        let (destination, intermediate) =
            (ParentOnly::new(destination), ParentOnly::new(intermediate));
        let readback = Readback { destination, intermediate, queue: queue.clone() };
        let fetch =
            |event: &Event| readback.fetch(event).map(|bytes| decode(ReadValues { bytes, ranges }));
        Ok(Self { event: Event::new(queue, event), fetch: Some(Box::new(fetch)) })
    }

    /// Completes when the values have been taken, so that later work cannot change them.
    pub fn event(&self) -> &Event {
        &self.event
    }

    /// Blocks until the values have arrived, and returns them. After teardown it may fail.
    pub fn wait(mut self) -> Result<T> {
        self.take_values().inspect(|_| self.event.split().2.finish_blocking_call())
    }

    fn take_values(&mut self) -> Result<T> {
        let fetch = self
            .fetch
            .take()
            .ok_or_else(|| error!(InvalidArgument, "the values have been taken"))?;
        fetch(&self.event)
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Result<T>> {
        ready!(Pin::new(&mut self.event).poll(task))?;
        Poll::Ready(self.take_values())
    }
}

impl<T> std::fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pending").field("event", &self.event).finish_non_exhaustive()
    }
}
