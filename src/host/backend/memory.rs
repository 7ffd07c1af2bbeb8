//! The host back end's memory. Each allocation has a lock, so racing queues are never undefined
//! behaviour, and an address that is not in a live allocation is a fault.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use crate::error::{Result, error};

/// What the system allocator gives zeroed without touching the pages.
pub(super) const ALIGNMENT: usize = 16;

pub(crate) struct Allocation {
    start: NonNull<u8>,
    layout: Layout,
    lock: Mutex<()>,
}

// SAFETY: the bytes are plain data, and this module reaches them only under the lock.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: allocated with this layout.
        unsafe { dealloc(self.start.as_ptr(), self.layout) }
    }
}

/// Checked bytes of an allocation.
#[derive(Clone)]
pub(crate) struct Region {
    allocation: Arc<Allocation>,
    offset: usize,
    pub len: usize,
}

impl Region {
    /// `access` must not reach other memory of the back end.
    #[inline]
    pub fn with<T>(&self, access: impl FnOnce(&mut [u8]) -> T) -> T {
        let _lock = self.allocation.lock.lock();
        // SAFETY: the range was checked against the allocation, and the lock is held.
        access(unsafe {
            std::slice::from_raw_parts_mut(
                self.allocation.start.as_ptr().add(self.offset),
                self.len,
            )
        })
    }

    pub fn copy_from(&self, source: &Self) {
        let same = Arc::ptr_eq(&self.allocation, &source.allocation);
        let (first, second) = match self.allocation.start < source.allocation.start {
            true => (&self.allocation, &source.allocation),
            false => (&source.allocation, &self.allocation),
        };
        let _locks = (first.lock.lock(), (!same).then(|| second.lock.lock()));
        // SAFETY: both ranges were checked, and both locks are held.
        unsafe {
            let from = source.allocation.start.add(source.offset);
            self.allocation.start.add(self.offset).copy_from(from, self.len.min(source.len));
        }
    }
}

/// The allocations of one context.
#[derive(Default)]
pub(crate) struct AddressSpace(RwLock<BTreeMap<u64, Arc<Allocation>>>);

impl AddressSpace {
    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        let out_of_memory = || error!(OutOfMemory, "the host cannot allocate {bytes} bytes");
        let layout =
            Layout::from_size_align(bytes.max(1), ALIGNMENT).map_err(|_| out_of_memory())?;
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or_else(out_of_memory)?;
        let address = start.as_ptr().expose_provenance() as u64;
        self.0
            .write()
            .insert(address, Arc::new(Allocation { start, layout, lock: Mutex::new(()) }));
        Ok(address)
    }

    pub fn free(&self, address: u64) -> Result<()> {
        let freed = self.0.write().remove(&address);
        freed.map(drop).ok_or_else(|| error!(Driver, "{address:#x} is not an allocation"))
    }

    pub fn region(&self, address: u64, len: usize) -> Result<Region> {
        let allocations = self.0.read();
        let found = allocations.range(..=address).next_back().and_then(|(&base, allocation)| {
            let offset = (address - base) as usize;
            (offset.checked_add(len)? <= allocation.layout.size()).then(|| Region {
                allocation: allocation.clone(),
                offset,
                len,
            })
        });
        found.ok_or_else(|| {
            error!(
                DeviceFault,
                "{len} bytes at {address:#x} are not in an allocation of this context"
            )
        })
    }

    pub fn clear(&self) {
        self.0.write().clear();
    }

    /// The number of allocations.
    pub fn len(&self) -> usize {
        self.0.read().len()
    }
}
