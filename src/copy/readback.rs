//! The memory in which an enqueued read arrives.

use std::sync::Arc;

use bytemuck::Pod;

use super::copier::{Copier, allocate_pinned, allocate_scratch};
use super::strategy::ReadRoute;
use crate::backend::Endpoint;
use crate::error::{Result, allocate_zeroed};
use crate::memory::{DeviceSlice, TemporaryBuffer};
use crate::queue::CommandEncoder;
use crate::sync::Mutex;

/// Pinned memory saves a small read about as much as staging this many bytes does.
const SMALL_READ_BENEFIT_BYTES: usize = 64 << 10;

pub(crate) enum ReadbackBuffer<E> {
    /// The encoder retains it too, so its owner can be dropped or forgotten.
    Heap(Arc<Mutex<Vec<E>>>),
    Temporary(TemporaryBuffer),
}

impl<E: Pod + Send> ReadbackBuffer<E> {
    /// Returns a buffer of `len` bytes for `copy_count` copies, by the first route that has room.
    pub(super) fn allocate(
        encoder: &CommandEncoder<'_>,
        routes: &[ReadRoute],
        len: usize,
        copy_count: usize,
    ) -> Result<Option<Self>> {
        for route in routes {
            let buffer = match route {
                ReadRoute::Heap => Some(Self::from_vec(allocate_zeroed(len / size_of::<E>())?)),
                ReadRoute::Pinned => {
                    allocate_pinned(encoder, len, SMALL_READ_BENEFIT_BYTES * copy_count + len)?
                        .map(Self::Temporary)
                }
                ReadRoute::Scratch => allocate_scratch(encoder, len)?.map(Self::Temporary),
            };
            if buffer.is_some() {
                return Ok(buffer);
            }
        }
        Ok(None)
    }

    /// Returns a buffer for a read that must not block, unless it can go to its destination.
    pub fn allocate_intermediate(
        copier: &Copier,
        encoder: &CommandEncoder<'_>,
        len: usize,
    ) -> Result<Option<TemporaryBuffer>> {
        Ok(match Self::allocate(encoder, copier.strategy.select_async_read_routes(len), len, 1)? {
            Some(Self::Temporary(buffer)) => Some(buffer),
            _ => None,
        })
    }

    /// Takes the values of a heap buffer whose reads have ended.
    pub fn take_vec(&self) -> Vec<E> {
        if let Self::Heap(values) = self { std::mem::take(&mut values.lock()) } else { Vec::new() }
    }

    pub fn from_vec(values: Vec<E>) -> Self {
        Self::Heap(Arc::new(Mutex::new(values)))
    }

    /// Enqueues reads of `slices`, which fill the buffer one after another.
    pub fn enqueue_reads<'g>(
        &self,
        copier: &Copier,
        encoder: &mut CommandEncoder<'g>,
        slices: impl IntoIterator<Item = DeviceSlice<'g>>,
    ) -> Result<()> {
        let mut steps = slices
            .into_iter()
            .scan(0, |offset, from| Some((std::mem::replace(offset, *offset + from.len()), from)));
        match self {
            Self::Temporary(buffer) => {
                let to = encoder.retain_buffer(buffer)?;
                steps.try_for_each(|(offset, from)| {
                    copier.copy(encoder, to.slice(offset, from.len()), from)
                })
            }
            Self::Heap(values) => {
                let bytes =
                    std::ptr::from_mut(bytemuck::cast_slice_mut::<E, u8>(&mut values.lock()));
                encoder.retain(values.clone(), bytes.len())?;
                steps.try_for_each(|(offset, from)| {
                    assert!(offset + from.len() <= bytes.len());
                    let to = Endpoint::Host(bytes.cast::<u8>().wrapping_add(offset));
                    // SAFETY: the vector is retained, and is not touched until the read has ended.
                    unsafe { encoder.transfer(to, from.endpoint(), from.len(), false) }
                })
            }
        }
    }

    /// # Safety
    /// The reads have ended, a call is in progress, and the buffer is not scratch memory.
    pub unsafe fn with_host_bytes(&mut self, read: impl FnOnce(&[u8])) {
        match self {
            Self::Heap(values) => read(bytemuck::cast_slice(&values.lock())),
            // SAFETY: the caller's promise.
            Self::Temporary(buffer) => read(unsafe { buffer.as_host_bytes() }),
        }
    }
}
