//! Many copies as one operation.

use super::event::Dependencies;
use super::global::Global;
use super::value::access::{Readable, Writable};
use super::value::{Elements, Value};
use crate::backend::RawEvent;
use crate::context::{Event, Queue};
use crate::error::{Error, Result};
use crate::transfer::{Direction, Span, Write};

const INITIAL_CAPACITY: usize = 64;

/// The copies of a batch, or the first one that was refused.
struct Batch<'a, C> {
    queue: &'a Queue,
    dependencies: Vec<&'a Event>,
    wait_list: Option<&'a [RawEvent]>,
    copies: Vec<C>,
    refusal: Option<Error>,
}

impl<'a, C> Batch<'a, C> {
    #[inline]
    fn new(queue: &'a Queue, wait_list: Option<&'a [RawEvent]>) -> Self {
        Self {
            queue,
            dependencies: Vec::new(),
            wait_list,
            copies: Vec::with_capacity(INITIAL_CAPACITY),
            refusal: None,
        }
    }

    #[inline(always)]
    fn add(&mut self, span: Result<Span<'a>>, copy: impl FnOnce(Span<'a>) -> C) {
        match span {
            Ok(span) => self.copies.push(copy(span)),
            Err(error) => self.refusal = self.refusal.take().or(Some(error)),
        }
    }

    /// Runs the batch unless a copy was refused, and leaves it empty.
    #[inline]
    fn run<T>(
        &mut self,
        run: impl FnOnce(&Queue, Dependencies<'_>, &[C]) -> Result<T>,
    ) -> Result<T> {
        let dependencies = Dependencies { events: &self.dependencies, wait_list: self.wait_list };
        let result =
            self.refusal.take().map_or_else(|| run(self.queue, dependencies, &self.copies), Err);
        self.dependencies.clear();
        self.copies.clear();
        result
    }
}

/// Writes to many globals in one operation, with the result of doing them in order.
/// See [`Queue::writes`].
pub struct WriteBatch<'a>(Batch<'a, Write<'a>>);

/// Reads of many globals in one operation. See [`Queue::reads`].
pub struct ReadBatch<'a>(Batch<'a, Span<'a>>, Vec<&'a mut [u8]>);

impl<'a> WriteBatch<'a> {
    #[inline]
    pub(super) fn new(queue: &'a Queue, wait_list: Option<&'a [RawEvent]>) -> Self {
        Self(Batch::new(queue, wait_list))
    }

    /// Adds a write of a whole value.
    #[inline(always)]
    pub fn write<T: Value + ?Sized, A: Writable>(
        &mut self,
        global: &'a Global<T, A>,
        value: &'a T,
    ) -> &mut Self {
        self.add(global.target.exact_span(Direction::Write, size_of_val(value)), value.bytes())
    }

    /// Adds a write of elements, from element `start_index`.
    #[inline]
    pub fn write_at<T: Elements + ?Sized, A: Writable>(
        &mut self,
        global: &'a Global<T, A>,
        start_index: usize,
        values: &'a [T::Element],
    ) -> &mut Self {
        self.add(global.element_span(Direction::Write, start_index, values.len()), values.bytes())
    }

    /// Adds a write of bytes, from byte `offset`.
    #[inline]
    pub fn write_bytes<T: ?Sized, A: Writable>(
        &mut self,
        global: &'a Global<T, A>,
        offset: usize,
        bytes: &'a [u8],
    ) -> &mut Self {
        self.add(global.target.checked_span(Direction::Write, offset, 1, bytes.len()), bytes)
    }

    #[inline(always)]
    fn add(&mut self, span: Result<Span<'a>>, bytes: &'a [u8]) -> &mut Self {
        self.0.add(span, |span| Write { span, bytes });
        self
    }

    /// Makes the batch wait for an event.
    pub fn after(&mut self, event: &'a Event) -> &mut Self {
        self.0.dependencies.push(event);
        self
    }

    /// Enqueues the writes and empties the batch. If one is refused, none is enqueued.
    #[inline]
    pub fn submit(&mut self) -> Result<Event> {
        self.0.run(Queue::write_spans)
    }
}

impl<'a> ReadBatch<'a> {
    #[inline]
    pub(super) fn new(queue: &'a Queue, wait_list: Option<&'a [RawEvent]>) -> Self {
        Self(Batch::new(queue, wait_list), Vec::with_capacity(INITIAL_CAPACITY))
    }

    /// Adds a read of a whole value.
    #[inline]
    pub fn read<T: Value + ?Sized, A: Readable>(
        &mut self,
        global: &'a Global<T, A>,
        value: &'a mut T,
    ) -> &mut Self {
        self.add(global.target.exact_span(Direction::Read, size_of_val(value)), value.bytes_mut())
    }

    /// Adds a read of elements, from element `start_index`.
    #[inline]
    pub fn read_at<T: Elements + ?Sized, A: Readable>(
        &mut self,
        global: &'a Global<T, A>,
        start_index: usize,
        values: &'a mut [T::Element],
    ) -> &mut Self {
        self.add(
            global.element_span(Direction::Read, start_index, values.len()),
            values.bytes_mut(),
        )
    }

    /// Adds a read of bytes, from byte `offset`.
    #[inline]
    pub fn read_bytes<T: ?Sized, A: Readable>(
        &mut self,
        global: &'a Global<T, A>,
        offset: usize,
        bytes: &'a mut [u8],
    ) -> &mut Self {
        self.add(global.target.checked_span(Direction::Read, offset, 1, bytes.len()), bytes)
    }

    #[inline(always)]
    fn add(&mut self, span: Result<Span<'a>>, bytes: &'a mut [u8]) -> &mut Self {
        self.0.add(span, |span| span);
        self.1.push(bytes);
        self
    }

    /// Makes the batch wait for an event.
    pub fn after(&mut self, event: &'a Event) -> &mut Self {
        self.0.dependencies.push(event);
        self
    }

    /// Does the reads, blocks until all have arrived, and empties the batch.
    pub fn wait(&mut self) -> Result<()> {
        let result = self
            .0
            .run(|queue, dependencies, spans| queue.read_spans(dependencies, spans, &mut self.1));
        self.1.clear();
        result
    }

    /// Enqueues a copy for each read, and empties the batch. On CUDA it blocks behind the queue
    /// unless the destinations are pinned.
    ///
    /// # Safety
    /// The destinations stay valid and unused until the event is complete.
    pub unsafe fn submit(&mut self) -> Result<Event> {
        // SAFETY: the caller's promise.
        let result = self.0.run(|queue, dependencies, spans| unsafe {
            queue.enqueue_reads(dependencies, spans, &mut self.1)
        });
        self.1.clear();
        result
    }
}

impl std::fmt::Debug for WriteBatch<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("WriteBatch").field("writes", &self.0.copies.len()).finish()
    }
}

impl std::fmt::Debug for ReadBatch<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ReadBatch").field("reads", &self.0.copies.len()).finish()
    }
}
