//! All of a context's memory, and the steps that release it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::device::{DeviceMemory, HeapBlock, MAX_SHARED_BYTES};
use super::retire::{AllocatedRange, RetireQueue};
use super::staging::StagingPool;
use crate::backend::RawModule;
use crate::backend::driver::ActiveDriver;
use crate::error::{Result, run_all};

/// The unused blocks that a context keeps. With the staging pool's 16 MiB, that is at most 32 MiB.
const MAX_IDLE_BYTES: u64 = 16 << 20;

pub(crate) struct MemoryPool {
    pub devices: Box<[Arc<DeviceMemory>]>,
    pub staging: StagingPool,
    pub retired: Arc<RetireQueue>,
}

/// Resources taken from the retire queue. Those that are not released return to it.
pub(crate) struct ReclaimBatch<'a> {
    pool: &'a MemoryPool,
    modules: Vec<Option<RawModule>>,
    /// For each device, by address.
    ranges: Vec<Vec<AllocatedRange>>,
    /// For each device of a closed context, the blocks to free whatever they hold.
    blocks: Vec<Vec<HeapBlock>>,
}

impl MemoryPool {
    pub fn new(device_count: usize) -> Self {
        let (retired, max_idle_bytes) = (Arc::default(), MAX_IDLE_BYTES / device_count as u64);
        let create =
            |device| Arc::new(DeviceMemory::new(device, max_idle_bytes, Arc::clone(&retired)));
        Self {
            devices: (0..device_count).map(create).collect(),
            staging: StagingPool::default(),
            retired,
        }
    }

    #[inline]
    pub fn needs_trim(&self) -> bool {
        self.retired.needs_trim.load(Relaxed)
    }

    pub fn has_retired(&self) -> bool {
        !self.retired.is_empty()
    }

    pub fn count_modules(&self) -> usize {
        self.retired.module_count.load(Relaxed)
    }

    /// Returns the bytes of all blocks and staging slabs, and the number of modules.
    pub fn count_resources(&self) -> (usize, usize) {
        let block_bytes: usize = self.devices.iter().map(|device| device.count_blocks().1).sum();
        (block_bytes + self.staging.count_bytes(), self.count_modules())
    }

    pub fn take_retired(&self) -> ReclaimBatch<'_> {
        let retired = self.retired.take();
        let mut ranges = vec![Vec::new(); self.devices.len()];
        retired.ranges.into_iter().for_each(|range| ranges[usize::from(range.device)].push(range));
        ranges.iter_mut().for_each(|ranges| ranges.sort_unstable_by_key(|range| range.address));
        ReclaimBatch { pool: self, modules: retired.modules, ranges, blocks: Vec::new() }
    }

    /// Frees unused blocks: those past the spares or, if `is_out_of_memory`, all and the idle staging
    /// slabs. It may wait for work on the device.
    pub fn trim(&self, driver: ActiveDriver<'_>, is_out_of_memory: bool) -> Result<()> {
        self.retired.clear_trim_request();
        // SAFETY: nothing is allocated in the blocks, and the context is not closed.
        unsafe {
            let free = |device: &Arc<DeviceMemory>| {
                device.free_blocks(driver, device.detach_idle_blocks(!is_out_of_memory))
            };
            let staging = is_out_of_memory.then(|| self.staging.free_slabs(driver, false));
            run_all(self.devices.iter().map(free).chain(staging))
        }
    }
}

impl ReclaimBatch<'_> {
    /// Excludes what views and graphs retain. Call it after the drain, when no call can retain more,
    /// and before the wait, which then covers the work of those that have been dropped.
    pub fn exclude_retained(&mut self, is_closed: bool) {
        for (device, ranges) in self.pool.devices.iter().zip(&mut self.ranges) {
            device.defer_retained(ranges);
            self.blocks.extend(is_closed.then(|| device.list_unretained_blocks()));
        }
    }

    /// Unloads the modules and frees the memory. Unless `is_idle`, ranges that share a block stay
    /// retired, since only the driver's own releases wait for work.
    ///
    /// # Safety
    /// The calls that began before `take_retired` have ended, and `exclude_retained` has run. Since
    /// then the context has been idle or, unless `is_idle`, its releases wait for work.
    pub unsafe fn release(mut self, driver: ActiveDriver<'_>, is_idle: bool) -> Result<()> {
        let (pool, is_closed) = (self.pool, !self.blocks.is_empty());
        let mut result = run_all(std::mem::take(&mut self.modules).into_iter().map(|module| {
            let unloaded = driver.release(|backend| match module.zip(backend.modules()) {
                // SAFETY: the caller's promise.
                Some((raw, modules)) => unsafe { modules.unload(raw) },
                None => Ok(()),
            });
            match unloaded {
                Ok(()) => _ = pool.retired.module_count.fetch_sub(1, Relaxed),
                Err(_) => self.modules.push(module),
            }
            unloaded
        }));
        let mut closed_blocks = std::mem::take(&mut self.blocks).into_iter();
        for (device, ranges) in pool.devices.iter().zip(&mut self.ranges) {
            let is_dedicated = |range: &mut AllocatedRange| range.len > MAX_SHARED_BYTES as u64;
            let dedicated: Vec<_> = ranges.extract_if(.., is_dedicated).collect();
            let blocks = device.detach_blocks(closed_blocks.next().unwrap_or_default(), &dedicated);
            if is_closed {
                ranges.clear();
            }
            // SAFETY: the caller's promise.
            unsafe {
                if is_idle {
                    device.free_ranges(&std::mem::take(ranges));
                }
                result = result.and(device.free_blocks(driver, blocks));
            }
        }
        if is_closed {
            // SAFETY: a closed context accepts no call that could use a buffer.
            return result.and(unsafe { pool.staging.free_slabs(driver, true) });
        }
        result
    }
}

impl Drop for ReclaimBatch<'_> {
    fn drop(&mut self) {
        self.pool.retired.retire_ranges(self.ranges.concat());
        if !self.modules.is_empty() {
            self.pool.retired.push(|retired| retired.modules.append(&mut self.modules));
        }
    }
}
