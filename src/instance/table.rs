//! One device's instances, indexed by global and read without a lock.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::hazard::HazardTracker;
use crate::backend::Memory;
use crate::backend::driver::ActiveDriver;
use crate::limits::MAX_GLOBALS;
use crate::memory::DeviceSlice;
use crate::registry::GlobalRecord;
use crate::sync::{AtomicU32, AtomicU64};

const PAGE_ENTRIES: usize = 32;
const DIRECTORY_COUNT: usize = (MAX_GLOBALS / PAGE_ENTRIES).ilog2() as usize + 1;

type Page = OnceLock<Box<[TableEntry; PAGE_ENTRIES]>>;

/// Directory `n` has 2ⁿ pages. Both are created on demand and never move, so readers need no guard.
/// Writers hold the lock of the device's instances.
#[derive(Default)]
pub(crate) struct InstanceTable([OnceLock<Box<[Page]>>; DIRECTORY_COUNT]);

/// Returns the directory of a global's index, its page there, and its entry in that.
#[inline(always)]
fn split_index(index: u32) -> (usize, usize, usize) {
    let page = index as usize / PAGE_ENTRIES + 1;
    let directory = page.ilog2() as usize;
    (directory, page - (1 << directory), index as usize % PAGE_ENTRIES)
}

#[derive(Default)]
struct TableEntry {
    /// 0 if empty, else twice the global's id, plus 1 once its initialisation is seen complete.
    tag: AtomicU64,
    address: AtomicU64,
    block: AtomicU32,
    /// The initialisation that the instance waits for.
    batch_number: AtomicU64,
    hazards: HazardTracker,
}

/// One global on one (device, context).
#[derive(Clone, Copy)]
pub(crate) struct Instance<'a> {
    pub address: u64,
    /// The block that it lies in; 0 for a module's variable.
    pub block: u32,
    pub hazards: &'a HazardTracker,
}

impl Instance<'_> {
    /// Returns the instance's bytes for the call that `_driver` belongs to.
    ///
    /// # Safety
    /// The instance was found during that call, and `record` is its global or, for a module's
    /// variable, has its size.
    #[inline(always)]
    pub unsafe fn as_slice<'g>(
        self,
        _driver: ActiveDriver<'g>,
        record: &GlobalRecord,
    ) -> DeviceSlice<'g> {
        // SAFETY: removal drains the calls in progress before it frees anything.
        unsafe {
            match self.block {
                0 => DeviceSlice::new(self.address, record.size, Memory::Symbol),
                block => DeviceSlice::in_allocation(
                    self.address,
                    record.size,
                    Memory::Allocated(record.placement()),
                    !(block as usize),
                ),
            }
        }
    }
}

impl InstanceTable {
    #[inline(always)]
    fn get_entry(&self, index: u32) -> Option<&TableEntry> {
        let (directory, page, entry) = split_index(index);
        Some(&self.0.get(directory)?.get()?.get(page)?.get()?[entry])
    }

    #[inline(always)]
    pub fn find_ready(&self, record: &GlobalRecord) -> Option<Instance<'_>> {
        // A global is refused from when it is unregistered, which is before its entries are cleared.
        self.find_by_tag(record, record.id << 1 | 1).filter(|_| !record.is_removed())
    }

    /// Finds an instance, with its batch if that has not been seen complete. It needs the lock.
    #[inline]
    pub fn find(&self, record: &GlobalRecord) -> Option<(Instance<'_>, Option<u64>)> {
        let entry = self.get_entry(record.index)?;
        let tag = Some(entry.tag.load(Relaxed)).filter(|tag| tag >> 1 == record.id)?;
        Some((
            self.find_by_tag(record, tag)?,
            (tag & 1 == 0).then(|| entry.batch_number.load(Relaxed)),
        ))
    }

    #[inline(always)]
    fn find_by_tag(&self, record: &GlobalRecord, tag: u64) -> Option<Instance<'_>> {
        let entry = self.get_entry(record.index)?;
        let address = entry.address.load(Acquire);
        if entry.tag.load(SeqCst) != tag {
            return None;
        }
        let block = entry.block.load(Acquire);
        // An instance that is removed and created again has the same tag, but during one call it
        // cannot have the same address.
        (entry.address.load(Acquire) == address).then_some(Instance {
            address,
            block,
            hazards: &entry.hazards,
        })
    }

    /// Adds an instance, which is ready at once if it has no batch to wait for.
    #[inline]
    pub fn insert(
        &self,
        record: &GlobalRecord,
        address: u64,
        block: u32,
        batch_number: Option<u64>,
    ) -> Instance<'_> {
        let (directory, page, entry) = split_index(record.index);
        let pages =
            self.0[directory].get_or_init(|| (0..1 << directory).map(|_| Page::new()).collect());
        let entry = &pages[page].get_or_init(Box::default)[entry];
        entry.address.store(address, Release);
        entry.block.store(block, Release);
        entry.batch_number.store(batch_number.unwrap_or(0), Relaxed);
        entry.tag.store(record.id << 1 | u64::from(batch_number.is_none()), Release);
        Instance { address, block, hazards: &entry.hazards }
    }

    /// It does nothing if the instance has been removed or replaced since that batch created it.
    pub fn mark_ready(&self, index: u32, batch_number: u64) {
        let Some(entry) = self.get_entry(index) else { return };
        let tag = entry.tag.load(Relaxed);
        if tag != 0 && entry.batch_number.load(Relaxed) == batch_number {
            entry.tag.store(tag | 1, Release);
        }
    }

    pub fn remove(&self, record: &GlobalRecord) -> Option<Instance<'_>> {
        let (instance, _) = self.find(record)?;
        self.get_entry(record.index)?.tag.store(0, SeqCst);
        Some(instance)
    }
}
