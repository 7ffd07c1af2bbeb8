//! The copies of a [`Global`].

use std::sync::Arc;

use bytemuck::Pod;

use super::global::Global;
use super::peer;
use super::pending::PendingRead;
use super::value::access::{Readable, Writable};
use super::value::{Elements, Value};
use crate::backend::{Endpoint, Memory};
use crate::context::{Event, Queue};
use crate::copy::Source;
use crate::error::{Result, allocate_zeroed, error};
use crate::queue::OwnedBytes;
use crate::transfer::Direction::{self, Read, Write};
use crate::transfer::Span;

struct OwnedElements<E>(Vec<E>);

impl<E: Pod> AsRef<[u8]> for OwnedElements<E> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

/// Copies of any value, whole or by the byte.
///
/// A copy runs in order on its queue; pass `queue.after(events)?` for other dependencies. It is
/// checked before anything is enqueued. Writes do not wait for the work already on the queue, and
/// are done with their source when they return. Reads block.
impl<T: Value + ?Sized, A> Global<T, A> {
    /// Enqueues a write of the whole value.
    #[inline]
    pub fn write(&self, queue: &Queue, value: &T) -> Result<Event>
    where
        A: Writable,
    {
        queue.write_span(
            self.target.exact_span(Write, size_of_val(value))?,
            Source::Borrowed(value.bytes()),
        )
    }

    /// Writes the whole value, and blocks until it is on the device.
    pub fn write_blocking(&self, queue: &Queue, value: &T) -> Result<()>
    where
        A: Writable,
    {
        queue.write_span_blocking(self.target.exact_span(Write, size_of_val(value))?, value.bytes())
    }

    /// Enqueues a write of bytes, from byte `offset`.
    #[inline]
    pub fn write_bytes(&self, queue: &Queue, offset: usize, bytes: &[u8]) -> Result<Event>
    where
        A: Writable,
    {
        queue.write_span(
            self.target.checked_span(Write, offset, 1, bytes.len())?,
            Source::Borrowed(bytes),
        )
    }

    /// Reads the whole value.
    #[inline]
    pub fn read(&self, queue: &Queue) -> Result<T>
    where
        T: Pod,
        A: Readable,
    {
        let mut value = T::zeroed();
        self.read_into(queue, &mut value).map(|()| value)
    }

    /// Reads the whole value into place, which suits one too large for the stack.
    #[inline]
    pub fn read_into(&self, queue: &Queue, value: &mut T) -> Result<()>
    where
        A: Readable,
    {
        queue.read_span(self.target.exact_span(Read, size_of_val(value))?, value.bytes_mut())
    }

    /// Reads bytes, from byte `offset`.
    pub fn read_bytes(&self, queue: &Queue, offset: usize, bytes: &mut [u8]) -> Result<()>
    where
        A: Readable,
    {
        queue.read_span(self.target.checked_span(Read, offset, 1, bytes.len())?, bytes)
    }

    /// Enqueues a copy of the whole value to another global on the same device.
    pub fn copy_to<B: Writable>(&self, queue: &Queue, target: &Global<T, B>) -> Result<Event>
    where
        A: Readable,
    {
        queue.copy_span(
            self.target.exact_span(Read, self.size())?,
            target.target.exact_span(Write, self.size())?,
        )
    }

    /// Copies the value from the (device, context) of `from` to that of `to`, in order on both
    /// queues, and gives an event of `to`.
    ///
    /// It goes peer to peer where the back end can. Otherwise it goes through the host, and blocks
    /// until the value has been read.
    pub fn copy_between(&self, from: &Queue, to: &Queue) -> Result<Event>
    where
        A: Readable + Writable,
    {
        let get_span = |direction| self.target.exact_span(direction, self.size());
        peer::copy_between((from, get_span(Read)?), (to, get_span(Write)?))
    }

    /// Enqueues a write of `len` bytes at byte `offset`, from device memory.
    ///
    /// # Safety
    /// `address` is memory of the queue's context, outside this global, and stays valid for `len`
    /// bytes until the event completes.
    pub unsafe fn copy_from_address(
        &self,
        queue: &Queue,
        offset: usize,
        address: u64,
        len: usize,
    ) -> Result<Event>
    where
        A: Writable,
    {
        // SAFETY: the caller's promise.
        unsafe {
            queue.copy_with_memory(
                self.target.checked_span(Write, offset, 1, len)?,
                Write,
                Endpoint::Device(address, Memory::DEVICE),
            )
        }
    }

    /// Enqueues a read of `len` bytes at byte `offset`, to device memory.
    ///
    /// # Safety
    /// As for [`copy_from_address`](Self::copy_from_address).
    pub unsafe fn copy_to_address(
        &self,
        queue: &Queue,
        offset: usize,
        address: u64,
        len: usize,
    ) -> Result<Event>
    where
        A: Readable,
    {
        // SAFETY: the caller's promise.
        unsafe {
            queue.copy_with_memory(
                self.target.checked_span(Read, offset, 1, len)?,
                Read,
                Endpoint::Device(address, Memory::DEVICE),
            )
        }
    }
}

/// Copies of an array's or a slice's elements. For other values, [`cast`](Self::cast) to one.
impl<T: Elements + ?Sized, A> Global<T, A> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.size().checked_div(size_of::<T::Element>()).unwrap_or(0)
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub(crate) fn element_span(
        &self,
        direction: Direction,
        start_index: usize,
        count: usize,
    ) -> Result<Span<'_>> {
        let stride = size_of::<T::Element>();
        self.target.checked_span(direction, start_index, stride, count.saturating_mul(stride))
    }

    /// Enqueues a write of elements, from element `start_index`.
    #[inline]
    pub fn write_at(
        &self,
        queue: &Queue,
        start_index: usize,
        values: &[T::Element],
    ) -> Result<Event>
    where
        A: Writable,
    {
        queue.write_span(
            self.element_span(Write, start_index, values.len())?,
            Source::Borrowed(values.bytes()),
        )
    }

    /// Writes elements from element `start_index`, and blocks until they are on the device.
    pub fn write_at_blocking(
        &self,
        queue: &Queue,
        start_index: usize,
        values: &[T::Element],
    ) -> Result<()>
    where
        A: Writable,
    {
        queue.write_span_blocking(
            self.element_span(Write, start_index, values.len())?,
            values.bytes(),
        )
    }

    /// Like [`write_at`](Self::write_at), but takes the buffer, which can save copying a large one.
    pub fn write_owned(
        &self,
        queue: &Queue,
        start_index: usize,
        values: Vec<T::Element>,
    ) -> Result<Event>
    where
        A: Writable,
    {
        let span = self.element_span(Write, start_index, values.len())?;
        queue.write_span(span, Source::Owned(&(Arc::new(OwnedElements(values)) as OwnedBytes)))
    }

    /// Reads elements, from element `start_index`.
    pub fn read_at(
        &self,
        queue: &Queue,
        start_index: usize,
        values: &mut [T::Element],
    ) -> Result<()>
    where
        A: Readable,
    {
        queue.read_span(self.element_span(Read, start_index, values.len())?, values.bytes_mut())
    }

    /// Reads all elements into a new vector.
    pub fn read_vec(&self, queue: &Queue) -> Result<Vec<T::Element>>
    where
        A: Readable,
    {
        let mut values =
            allocate_zeroed(self.len()).map_err(|error| error.for_global(self.name()))?;
        self.read_at(queue, 0, &mut values).map(|()| values)
    }

    /// Enqueues a read of as many elements as `buffer` has, from element `start_index`.
    pub fn read_async(
        &self,
        queue: &Queue,
        start_index: usize,
        buffer: Vec<T::Element>,
    ) -> Result<PendingRead<T::Element>>
    where
        A: Readable,
    {
        PendingRead::read_elements(
            queue,
            self.element_span(Read, start_index, buffer.len())?,
            buffer,
        )
    }

    /// Enqueues a copy of a range of elements to element `start_index` of a global on the same device.
    /// That may be this global, and the ranges may overlap.
    pub fn copy_range_to<U, B>(
        &self,
        queue: &Queue,
        range: std::ops::Range<usize>,
        target: &Global<U, B>,
        start_index: usize,
    ) -> Result<Event>
    where
        U: Elements<Element = T::Element> + ?Sized,
        A: Readable,
        B: Writable,
    {
        let backwards = || {
            error!(OutOfBounds, "the range {range:?} ends before it starts").for_global(self.name())
        };
        let count = range.end.checked_sub(range.start).ok_or_else(backwards)?;
        queue.copy_span(
            self.element_span(Read, range.start, count)?,
            target.element_span(Write, start_index, count)?,
        )
    }
}
