//! Pinned memory, for drivers whose copies of ordinary host memory are slow and blocking.
//!
//! `cuMemHostAlloc` takes over 1 ms, so a slab is allocated only after `SLAB_BREAK_EVEN_BYTES` of
//! copies could have used it.

use std::sync::{Arc, Weak};

use super::buffer::TemporaryBuffer;
use crate::backend::driver::ActiveDriver;
use crate::error::{Result, run_all};
use crate::placement::Placement;
use crate::sync::{Mutex, rank};

pub(crate) const CHUNK_BYTES: usize = 1 << 20;
pub(crate) const MAX_CHUNKS: usize = 16;
const CHUNKS_IN_SLAB: usize = 2;
const SLAB_BYTES: usize = CHUNKS_IN_SLAB * CHUNK_BYTES;
const BUFFER_ALIGNMENT: usize = 256;
/// Staging this many bytes saves about the time that allocating a slab takes.
const SLAB_BREAK_EVEN_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(crate) struct StagingPool {
    state: Mutex<StagingState, rank::Staging>,
    /// Apart from `state`, so that a chunk can be dropped under that lock.
    free_chunks: Arc<Mutex<Vec<u64>>>,
}

#[derive(Default)]
struct StagingState {
    slabs: Vec<u64>,
    /// The chunk that small buffers are cut from, and its used bytes.
    current: (Weak<Chunk>, usize),
    /// The bytes that found no free chunk, less `SLAB_BREAK_EVEN_BYTES` for each slab.
    staged_bytes: usize,
}

struct Chunk {
    address: u64,
    free_chunks: Arc<Mutex<Vec<u64>>>,
}

impl Drop for Chunk {
    fn drop(&mut self) {
        self.free_chunks.lock().push(self.address);
    }
}

fn create_buffer(chunk: Arc<Chunk>, offset: usize, len: usize) -> TemporaryBuffer {
    let address = chunk.address + offset as u64;
    TemporaryBuffer { owner: chunk, address, len, placement: Placement::PinnedHost }
}

impl StagingPool {
    fn pop_chunk(&self) -> Option<Arc<Chunk>> {
        let address = self.free_chunks.lock().pop()?;
        Some(Arc::new(Chunk { address, free_chunks: self.free_chunks.clone() }))
    }

    /// Allocates slabs until `chunk_count` chunks are free, if the copies so far justify all of them.
    /// `benefit_bytes` is what the chunks would save this call, in staged bytes.
    pub fn grow(
        &self,
        driver: ActiveDriver<'_>,
        chunk_count: usize,
        benefit_bytes: usize,
    ) -> Result<()> {
        let mut state = self.state.lock();
        let missing_count = chunk_count.saturating_sub(self.free_chunks.lock().len());
        if missing_count > 0 {
            state.staged_bytes = state.staged_bytes.saturating_add(benefit_bytes);
        }
        let slab_count = missing_count
            .div_ceil(CHUNKS_IN_SLAB)
            .min(MAX_CHUNKS / CHUNKS_IN_SLAB - state.slabs.len());
        let is_justified = state.staged_bytes >= slab_count * SLAB_BREAK_EVEN_BYTES;
        for _ in (0..slab_count).filter(|_| is_justified) {
            state.staged_bytes -= SLAB_BREAK_EVEN_BYTES;
            let slab = match driver.allocate(0, SLAB_BYTES, Placement::PinnedHost) {
                Ok(slab) => slab,
                Err(error) => return error.fall_back::<()>().map(drop),
            };
            // SAFETY: the host may use pinned memory at its address. Slices need initialised bytes.
            unsafe { std::ptr::write_bytes(slab as *mut u8, 0, SLAB_BYTES) };
            state.slabs.push(slab);
            self.free_chunks.lock().extend((slab..).step_by(CHUNK_BYTES).take(CHUNKS_IN_SLAB));
        }
        Ok(())
    }

    /// Allocates the first slab now.
    pub fn prepare(&self, driver: ActiveDriver<'_>) -> Result<()> {
        if self.count_bytes() == 0 { self.grow(driver, 1, SLAB_BREAK_EVEN_BYTES) } else { Ok(()) }
    }

    /// Returns up to `count` whole chunks.
    pub fn allocate_chunks(&self, count: usize) -> Vec<TemporaryBuffer> {
        let chunks = std::iter::from_fn(|| self.pop_chunk()).take(count);
        chunks.map(|chunk| create_buffer(chunk, 0, CHUNK_BYTES)).collect()
    }

    /// Returns a buffer of at most `CHUNK_BYTES`, if there is room for it.
    pub fn allocate(&self, len: usize) -> Option<TemporaryBuffer> {
        let (current, used_bytes) = &mut self.state.lock().current;
        let (chunk, offset) = match current.upgrade().filter(|_| *used_bytes + len <= CHUNK_BYTES) {
            Some(chunk) => (chunk, *used_bytes),
            None => (self.pop_chunk().inspect(|chunk| *current = Arc::downgrade(chunk))?, 0),
        };
        *used_bytes = (offset + len).next_multiple_of(BUFFER_ALIGNMENT);
        Some(create_buffer(chunk, offset, len))
    }

    pub fn count_bytes(&self) -> usize {
        self.state.lock().slabs.len() * SLAB_BYTES
    }

    /// Frees the slabs whose chunks are all free, or every slab.
    ///
    /// # Safety
    /// If `is_closed`, no buffer is used again.
    pub(super) unsafe fn free_slabs(
        &self,
        driver: ActiveDriver<'_>,
        is_closed: bool,
    ) -> Result<()> {
        let (mut state, mut free_chunks) = (self.state.lock(), self.free_chunks.lock());
        let is_in_slab = |slab: u64, chunk: u64| (slab..slab + SLAB_BYTES as u64).contains(&chunk);
        let is_idle = |&mut slab: &mut u64| {
            is_closed
                || free_chunks.iter().filter(|&&chunk| is_in_slab(slab, chunk)).count()
                    == CHUNKS_IN_SLAB
        };
        let slabs: Vec<_> = state.slabs.extract_if(.., is_idle).collect();
        free_chunks.retain(|&chunk| !slabs.iter().any(|&slab| is_in_slab(slab, chunk)));
        drop((free_chunks, state));
        run_all(slabs.iter().map(|&slab| {
            // SAFETY: no buffer is left in the slab, or the caller's promise.
            let freed =
                driver.release(|backend| unsafe { backend.free(0, slab, Placement::PinnedHost) });
            freed.inspect_err(|_| self.state.lock().slabs.push(slab))
        }))
    }
}
