//! One device's blocks. Small instances share blocks, and a large one has a block to itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hashbrown::HashMap;

use super::buffer::TemporaryBuffer;
use super::heap::{Block, Heap};
use super::retire::{AllocatedRange, RetireQueue};
use crate::backend::driver::ActiveDriver;
use crate::error::{Result, error, run_all};
use crate::placement::Placement;
use crate::sync::{Mutex, rank};

/// A larger allocation gets a block to itself, so that its release frees the block.
pub(crate) const MAX_SHARED_BYTES: usize = 1 << 20;
/// Shared blocks double from this size, so that few are allocated.
const MIN_BLOCK_BYTES: u64 = 64 << 10;
/// CUDA maps memory in units of this size.
const MAX_BLOCK_BYTES: u64 = 2 << 20;
/// Past this much scratch memory, copies block instead of waiting behind a busy queue.
const MAX_SCRATCH_BYTES: u64 = 1 << 30;
const SCRATCH_ALIGNMENT: u64 = 256;

/// There is a heap for each placement, and then one for scratch memory.
const HEAP_PLACEMENTS: [Placement; 4] =
    [Placement::Device, Placement::PinnedHost, Placement::Shared, Placement::Device];
const SCRATCH_HEAP: usize = 3;

/// A block, with the index of its heap or, for a dedicated one, of its placement's heap.
pub(super) type HeapBlock = (usize, Block);

/// What keeps an instance's memory alive.
#[derive(Clone, Copy)]
pub(crate) enum Retainer {
    View,
    Graph,
}

pub(crate) struct DeviceMemory {
    device: usize,
    /// The unused bytes that are kept for reuse.
    max_idle_bytes: u64,
    retired: Arc<RetireQueue>,
    state: Mutex<BlockState, rank::Memory>,
}

#[derive(Default)]
struct BlockState {
    heaps: [Heap; 4],
    /// The blocks that hold one instance each, by number.
    dedicated: HashMap<u32, HeapBlock>,
    /// Blocks that nothing uses or will use.
    unused: Vec<HeapBlock>,
    last_block_number: u32,
    /// The counts of each `Retainer` of the instance at an address.
    retain_counts: BTreeMap<u64, [u32; 2]>,
    /// Retired ranges that are still retained.
    retained_ranges: HashMap<u64, AllocatedRange>,
}

impl BlockState {
    fn iter_shared_blocks(&self) -> impl Iterator<Item = HeapBlock> {
        let heaps = self.heaps.iter().enumerate();
        heaps.flat_map(|(index, heap)| heap.blocks().map(move |block| (index, block)))
    }

    fn iter_blocks(&self) -> impl Iterator<Item = HeapBlock> {
        self.iter_shared_blocks().chain(self.dedicated.values().chain(&self.unused).copied())
    }

    fn free_range(&mut self, range: AllocatedRange) {
        match self.dedicated.remove(&range.block) {
            Some(block) => self.unused.push(block),
            None => self.heaps[range.placement as usize].free(range.address, range.len),
        }
    }
}

impl DeviceMemory {
    pub(super) fn new(device: usize, max_idle_bytes: u64, retired: Arc<RetireQueue>) -> Self {
        Self { device, max_idle_bytes, retired, state: Mutex::default() }
    }

    /// Allocates from the existing blocks. Returns the address, and the number of its block.
    pub fn allocate_existing(
        &self,
        placement: Placement,
        len: u64,
        alignment: u64,
    ) -> Option<(u64, u32)> {
        (len <= MAX_SHARED_BYTES as u64).then_some(())?;
        self.state.lock().heaps[placement as usize].allocate(len, alignment)
    }

    pub fn count_free_bytes(&self, placement: Placement) -> u64 {
        let heap = &self.state.lock().heaps[placement as usize];
        heap.reserved_bytes - heap.used_bytes
    }

    /// Allocates from a new block.
    pub fn allocate_new(
        &self,
        driver: ActiveDriver<'_>,
        placement: Placement,
        len: u64,
        alignment: u64,
    ) -> Result<(u64, u32)> {
        let (state, heap) = (&mut *self.state.lock(), placement as usize);
        let padding = if alignment > driver.info.alignment as u64 { alignment - 1 } else { 0 };
        let allocated = if len > MAX_SHARED_BYTES as u64 {
            // A retry after a failed initialisation finds that attempt's block.
            let is_reusable = |each: &mut HeapBlock| (each.0, each.1.len) == (heap, len + padding);
            let block = match state.unused.pop_if(is_reusable) {
                Some((_, block)) => block,
                None => self.allocate_block(driver, state, heap, len + padding)?,
            };
            state.dedicated.insert(block.number, (heap, block));
            let address = block.base.next_multiple_of(alignment);
            (address <= block.base + padding).then_some((address, block.number))
        } else {
            let min_len = state.heaps[heap].reserved_bytes.clamp(MIN_BLOCK_BYTES, MAX_BLOCK_BYTES);
            let block = self.allocate_block(driver, state, heap, min_len.max(len + padding))?;
            state.heaps[heap].add_block(block);
            state.heaps[heap].allocate(len, alignment)
        };
        allocated.ok_or_else(|| error!(Driver, "the back end's memory lacks its stated alignment"))
    }

    fn allocate_block(
        &self,
        driver: ActiveDriver<'_>,
        state: &mut BlockState,
        heap: usize,
        len: u64,
    ) -> Result<Block> {
        let _span = tracing::debug_span!("allocate", device = self.device, bytes = len).entered();
        let base = driver.allocate(self.device, len as usize, HEAP_PLACEMENTS[heap])?;
        state.last_block_number = state.last_block_number.checked_add(1).unwrap_or(1);
        Ok(Block { base, len, number: state.last_block_number })
    }

    /// Allocates scratch memory from the existing blocks or, with `driver`, also from a new one.
    /// Returns `None` if that is not enough, or would exceed the limit.
    pub fn allocate_scratch(
        self: &Arc<Self>,
        driver: Option<ActiveDriver<'_>>,
        len: usize,
    ) -> Result<Option<TemporaryBuffer>> {
        let aligned_len = (len as u64).next_multiple_of(SCRATCH_ALIGNMENT);
        let state = &mut *self.state.lock();
        let mut allocated = state.heaps[SCRATCH_HEAP].allocate(aligned_len, SCRATCH_ALIGNMENT);
        if let (None, Some(driver)) = (allocated, driver) {
            let is_aligned = driver.info.alignment as u64 >= SCRATCH_ALIGNMENT;
            let min_len = aligned_len + if is_aligned { 0 } else { SCRATCH_ALIGNMENT };
            let block_len = (min_len.next_power_of_two())
                .clamp(MIN_BLOCK_BYTES, min_len.next_multiple_of(MAX_BLOCK_BYTES));
            if state.heaps[SCRATCH_HEAP].reserved_bytes + block_len <= MAX_SCRATCH_BYTES {
                let block = self.allocate_block(driver, state, SCRATCH_HEAP, block_len)?;
                state.heaps[SCRATCH_HEAP].add_block(block);
                allocated = state.heaps[SCRATCH_HEAP].allocate(aligned_len, SCRATCH_ALIGNMENT);
            }
        }
        Ok(allocated.map(|(address, _)| {
            let owner = Arc::new(Scratch { memory: self.clone(), address, len: aligned_len });
            TemporaryBuffer { owner, address, len, placement: Placement::Device }
        }))
    }

    /// Makes ranges available again.
    ///
    /// # Safety
    /// No call, work or slot refers to them.
    pub unsafe fn free_ranges(&self, ranges: &[AllocatedRange]) {
        let mut state = self.state.lock();
        let is_adjacent = |left: &AllocatedRange, right: &AllocatedRange| {
            left.block == right.block && left.address + left.len == right.address
        };
        for run in ranges.chunk_by(is_adjacent) {
            state.free_range(AllocatedRange {
                len: run.iter().map(|range| range.len).sum(),
                ..run[0]
            });
        }
    }

    /// Keeps the memory of instances that the caller's call has found.
    pub fn retain(self: &Arc<Self>, retainer: Retainer, addresses: Vec<u64>) -> RetainedRanges {
        let mut state = self.state.lock();
        for &address in &addresses {
            state.retain_counts.entry(address).or_default()[retainer as usize] += 1;
        }
        RetainedRanges { memory: self.clone(), retainer, addresses }
    }

    pub fn is_retained_by_graph(&self, address: u64) -> bool {
        let counts = self.state.lock().retain_counts.get(&address).copied();
        counts.is_some_and(|counts| counts[Retainer::Graph as usize] > 0)
    }

    /// Removes from `ranges` those that are retained, which are retired again with their last retainer.
    pub(super) fn defer_retained(&self, ranges: &mut Vec<AllocatedRange>) {
        let state = &mut *self.state.lock();
        let retained =
            ranges.extract_if(.., |range| state.retain_counts.contains_key(&range.address));
        state.retained_ranges.extend(retained.map(|range| (range.address, range)));
    }

    /// Returns the blocks that hold no retained instance.
    pub(super) fn list_unretained_blocks(&self) -> Vec<HeapBlock> {
        let state = self.state.lock();
        let is_unretained = |(_, block): &HeapBlock| {
            state.retain_counts.range(block.base..block.base + block.len).next().is_none()
        };
        state.iter_blocks().filter(is_unretained).collect()
    }

    /// Removes the blocks from their heaps, whatever is allocated in them, and the dedicated blocks
    /// of `ranges`. Returns them all, for `free_blocks`.
    pub(super) fn detach_blocks(
        &self,
        mut blocks: Vec<HeapBlock>,
        ranges: &[AllocatedRange],
    ) -> Vec<HeapBlock> {
        let state = &mut *self.state.lock();
        for &(heap, block) in &blocks {
            let unused_count = state.unused.len();
            state.unused.retain(|(_, each)| each.number != block.number);
            if state.dedicated.remove(&block.number).is_none() && state.unused.len() == unused_count
            {
                state.heaps[heap].remove_block(block);
            }
        }
        blocks.extend(ranges.iter().filter_map(|range| state.dedicated.remove(&range.block)));
        blocks
    }

    /// Removes unused blocks from their heaps and returns them. If `keeps_spares`, one shared block of
    /// each placement and some scratch memory stay, which saves a reload its allocation.
    pub(super) fn detach_idle_blocks(&self, keeps_spares: bool) -> Vec<HeapBlock> {
        let state = &mut *self.state.lock();
        let idle =
            state.iter_shared_blocks().filter(|&(heap, block)| state.heaps[heap].is_unused(block));
        let mut idle: Vec<_> = idle.collect();
        let (mut budget, mut has_spare) = (self.max_idle_bytes, [false; 4]);
        idle.retain(|&(heap, block)| {
            let is_spare = keeps_spares && block.len <= budget && !has_spare[heap];
            if is_spare {
                (budget, has_spare[heap]) = (budget - block.len, heap != SCRATCH_HEAP);
            }
            !is_spare
        });
        idle.iter().for_each(|&(heap, block)| state.heaps[heap].remove_block(block));
        idle.append(&mut state.unused);
        idle
    }

    /// It holds no lock meanwhile, because a free may wait for the device.
    ///
    /// # Safety
    /// The blocks are detached, and no call uses them. No work does, unless releases wait for it.
    pub(super) unsafe fn free_blocks(
        &self,
        driver: ActiveDriver<'_>,
        blocks: Vec<HeapBlock>,
    ) -> Result<()> {
        run_all(blocks.into_iter().map(|(heap, block)| {
            // SAFETY: the caller's promise.
            let freed = driver.release(|backend| unsafe {
                backend.free(self.device, block.base, HEAP_PLACEMENTS[heap])
            });
            freed.inspect_err(|_| {
                self.state.lock().unused.push((heap, block));
                self.retired.needs_trim.store(true, Relaxed);
            })
        }))
    }

    /// Returns the number of blocks, and their bytes.
    pub fn count_blocks(&self) -> (usize, usize) {
        let state = self.state.lock();
        state
            .iter_blocks()
            .fold((0, 0), |(count, bytes), (_, block)| (count + 1, bytes + block.len as usize))
    }
}

struct Scratch {
    memory: Arc<DeviceMemory>,
    address: u64,
    len: u64,
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let heap = &mut self.memory.state.lock().heaps[SCRATCH_HEAP];
        heap.free(self.address, self.len);
        if heap.reserved_bytes > self.memory.max_idle_bytes {
            self.memory.retired.needs_trim.store(true, Relaxed);
        }
    }
}

/// Keeps instances' memory from being reused or freed, through removal and teardown.
pub(crate) struct RetainedRanges {
    memory: Arc<DeviceMemory>,
    retainer: Retainer,
    addresses: Vec<u64>,
}

impl Drop for RetainedRanges {
    fn drop(&mut self) {
        let (state, mut released) = (&mut *self.memory.state.lock(), Vec::new());
        for address in &self.addresses {
            let counts = state.retain_counts.entry(*address).or_default();
            counts[self.retainer as usize] -= 1;
            if *counts == [0; 2] {
                state.retain_counts.remove(address);
                released.extend(state.retained_ranges.remove(address));
            }
        }
        self.memory.retired.retire_ranges(released);
    }
}
