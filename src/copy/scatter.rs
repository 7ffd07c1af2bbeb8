//! Many small writes as one operation, where the back end offers that.

use std::marker::PhantomData;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use smallvec::SmallVec;

use super::strategy::SMALL_WRITE_BYTES;
use crate::backend::driver::{ActiveDriver, Driver};
use crate::backend::{Memory, Piece, ScatterInfo};
use crate::error::Result;
use crate::memory::DeviceSlice;
use crate::queue::CommandEncoder;

/// A larger piece is faster on the copy engine than on one warp of a scatter kernel.
pub(super) const MAX_PIECE_BYTES: usize = 4 << 10;
/// With this many copies to fill an image's slots, the kernel saves the time that it takes to load.
const MIN_SLOTS_TO_LOAD: usize = 32;

#[derive(Clone, Copy)]
enum Status {
    NotLoaded,
    /// A batch has missed it, so the next call that may wait loads it.
    Requested,
    Loaded,
    Unavailable,
}

/// Loading it may wait for the device, so a batch never does. Its failure fails no call.
pub(crate) struct ScatterKernel {
    info: Option<ScatterInfo>,
    status: AtomicU8,
}

impl ScatterKernel {
    pub(super) fn new(driver: &Driver) -> Self {
        let info = driver.backend.scatter().map(|scatter| scatter.scatter_info());
        Self { info, status: AtomicU8::new(Status::NotLoaded as u8) }
    }

    #[inline]
    fn has_status(&self, status: Status) -> bool {
        self.status.load(Acquire) == status as u8
    }

    fn request(&self) {
        let _already_set = self.status.compare_exchange(
            Status::NotLoaded as u8,
            Status::Requested as u8,
            Relaxed,
            Relaxed,
        );
    }

    #[inline]
    pub fn is_requested(&self) -> bool {
        self.has_status(Status::Requested)
    }

    /// Requests the kernel if it would fill this many separate slots faster.
    pub fn request_for_slots(&self, slot_count: usize) {
        if self.reaches_slots() && slot_count >= MIN_SLOTS_TO_LOAD {
            self.request();
        }
    }

    /// Loads the kernel on every device, if it is requested or `is_forced`.
    pub fn load(&self, driver: ActiveDriver<'_>, is_forced: bool) -> Result<()> {
        if self.info.is_none()
            || self.has_status(Status::Loaded)
            || !(is_forced || self.is_requested())
        {
            return Ok(());
        }
        let loaded = (0..driver.info.devices).try_for_each(|device| driver.load_scatter(device));
        self.status.store(
            if loaded.is_ok() { Status::Loaded } else { Status::Unavailable } as u8,
            Release,
        );
        loaded.or_else(|error| error.fall_back::<()>().map(drop))
    }

    pub(super) fn reaches_slots(&self) -> bool {
        self.info.is_some_and(|info| info.reaches_slots)
    }

    #[inline]
    pub(super) fn accepts_inline(&self, table_len: usize) -> bool {
        self.info.is_some_and(|info| table_len <= info.max_inline_bytes)
    }

    /// Tells whether to scatter this many pieces, and requests the kernel if only that is missing.
    #[inline]
    pub(super) fn is_faster(&self, encoder: &CommandEncoder<'_>, piece_count: usize) -> bool {
        if encoder.is_capturing() || self.info.is_none_or(|info| piece_count < info.min_pieces) {
            return false;
        }
        let is_loaded = self.has_status(Status::Loaded);
        if !is_loaded {
            self.request();
        }
        is_loaded
    }
}

/// Pieces and their bytes, laid out as a back end's [`Table`](crate::backend::Table).
pub(super) struct ScatterTable<'g> {
    /// A table that fits a kernel's arguments needs no allocation.
    words: SmallVec<u64, 256>,
    pub piece_count: usize,
    slices: PhantomData<DeviceSlice<'g>>,
}

impl<'g> ScatterTable<'g> {
    #[inline]
    pub fn new() -> Self {
        Self { words: SmallVec::new(), piece_count: 0, slices: PhantomData }
    }

    /// Replaces the contents with as many of `pieces` as can be uploaded without blocking, and tells
    /// whether there were any.
    #[inline]
    pub fn fill<T>(
        &mut self,
        pieces: &mut (impl Iterator<Item = (DeviceSlice<'g>, T)> + Clone),
        mut fill: impl FnMut(T, &mut [u8]),
    ) -> bool {
        let (mut count, mut table_len) = (0, 0);
        for (slice, _) in pieces.clone() {
            let len = size_of::<Piece>() + slice.len().next_multiple_of(8);
            if table_len + len > SMALL_WRITE_BYTES {
                break;
            }
            (count, table_len) = (count + 1, table_len + len);
        }
        self.piece_count = count;
        self.words.clear();
        self.words.resize(table_len / 8, 0);
        let (entries, values) = self.words.split_at_mut(count * size_of::<Piece>() / 8);
        let (mut offset, values) = (0, bytemuck::cast_slice_mut::<_, u8>(values));
        for (entry, (slice, source)) in bytemuck::cast_slice_mut(entries).iter_mut().zip(pieces) {
            let table_offset = (count * size_of::<Piece>() + offset) as u32;
            *entry =
                Piece { address: slice.address(), offset: table_offset, len: slice.len() as u32 };
            fill(source, &mut values[offset..][..slice.len()]);
            offset += slice.len().next_multiple_of(8);
        }
        count > 0
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words)
    }

    pub fn iter_writes(&self) -> impl Iterator<Item = (DeviceSlice<'g>, &[u8])> {
        let pieces: &[Piece] =
            bytemuck::cast_slice(&self.as_bytes()[..self.piece_count * size_of::<Piece>()]);
        pieces.iter().map(|&Piece { address, offset, len }| {
            // SAFETY: the piece was made from a slice, which a scatter treats as device memory.
            let slice = unsafe { DeviceSlice::new(address, len as usize, Memory::DEVICE) };
            (slice, &self.as_bytes()[offset as usize..][..len as usize])
        })
    }
}
