//! Allocates and initialises a batch of instances: a few ranges, and one copy for each run of them.

use std::cmp::Reverse;
use std::sync::Arc;

use crate::backend::Memory;
use crate::copy::{Copier, SMALL_WRITE_BYTES, Source};
use crate::error::{Result, host_memory_error};
use crate::memory::{AllocatedRange, DeviceSlice, MAX_SHARED_BYTES};
use crate::placement::Placement;
use crate::queue::{CommandEncoder, OwnedBytes};
use crate::registry::{GlobalRecord, InitialValue};

/// With this many free bytes, a group is split to fit them before a block is added.
const MAX_FREE_BYTES: u64 = 4 * MAX_SHARED_BYTES as u64;

/// An instance that is being created.
pub(super) struct PendingInstance<'r> {
    pub record: &'r GlobalRecord,
    /// Its index among the records that were asked for.
    pub index: usize,
    /// `None` for zeros.
    pub initial: Option<InitialValue>,
    placement: Placement,
    alignment: usize,
    footprint: usize,
    pub address: u64,
    /// 0 until it has an address.
    pub block: u32,
}

impl<'r> PendingInstance<'r> {
    #[inline]
    pub fn new(record: &'r GlobalRecord, index: usize, initial: Option<InitialValue>) -> Self {
        let (placement, alignment, footprint) =
            (record.placement(), record.alignment(), record.footprint());
        Self { record, index, initial, placement, alignment, footprint, address: 0, block: 0 }
    }

    /// Instances with the same key can share a range, and a copy.
    fn get_group_key(&self) -> (Placement, bool, bool) {
        (self.placement, self.initial.is_none(), self.footprint > SMALL_WRITE_BYTES)
    }

    pub fn get_range(&self, device: usize) -> AllocatedRange {
        let &Self { address, placement, block, .. } = self;
        AllocatedRange {
            address,
            len: self.footprint as u64,
            device: device as u16,
            placement,
            block,
        }
    }
}

/// Sorts `instances`, and gives each an address.
pub(super) fn assign_addresses(
    encoder: &CommandEncoder<'_>,
    mut instances: &mut [PendingInstance<'_>],
) -> Result<()> {
    // Descending alignment leaves no padding, because a footprint is a multiple of its alignment.
    let get_order =
        |instance: &PendingInstance<'_>| (instance.get_group_key(), Reverse(instance.alignment));
    if !instances.is_sorted_by_key(get_order) {
        instances.sort_by_key(get_order);
    }
    while let [first, ..] = &*instances {
        let mut len = 0;
        let group = instances.iter().take_while(|next| {
            len += next.footprint;
            next.get_group_key() == first.get_group_key()
                && next.footprint <= SMALL_WRITE_BYTES
                && len <= MAX_SHARED_BYTES
        });
        let group_len = group.count().max(1);
        let assigned_count = allocate_group(encoder, &mut instances[..group_len])?;
        instances = &mut instances[assigned_count..];
    }
    Ok(())
}

/// Allocates one range for the group, or for its first part if memory is fragmented. Returns the
/// number of instances in the range.
fn allocate_group(
    encoder: &CommandEncoder<'_>,
    mut group: &mut [PendingInstance<'_>],
) -> Result<usize> {
    let memory = &encoder.queues().memory.devices[encoder.device()];
    let (placement, alignment) = (group[0].placement, group[0].alignment as u64);
    let (mut address, block) = loop {
        let len = group.iter().map(|instance| instance.footprint as u64).sum();
        if let Some(allocated) = memory.allocate_existing(placement, len, alignment) {
            break allocated;
        }
        if group.len() == 1 || memory.count_free_bytes(placement) < MAX_FREE_BYTES {
            let allocated = memory.allocate_new(encoder.driver(), placement, len, alignment);
            break allocated.map_err(|error| group[0].record.annotate(error))?;
        }
        let half = group.len() / 2;
        group = &mut group[..half];
    };
    for instance in group.iter_mut() {
        (instance.address, instance.block) = (address, block);
        address += instance.footprint as u64;
    }
    Ok(group.len())
}

struct SharedBytes(InitialValue);

impl AsRef<[u8]> for SharedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Enqueues the initial values of instances that have addresses.
pub(super) fn initialise(
    copier: &Copier,
    encoder: &mut CommandEncoder<'_>,
    instances: &[PendingInstance<'_>],
) -> Result<()> {
    let uploads = instances.iter().filter(|instance| instance.initial.is_some());
    // A large upload would block the host behind whatever is on the user's queue.
    if copier.may_block(uploads.map(|instance| instance.footprint).sum())
        && !encoder.is_auxiliary()
        && let Some(mut auxiliary) = encoder.acquire_auxiliary_queue()?
    {
        initialise(copier, &mut auxiliary, instances)?;
        return encoder
            .wait_for(&auxiliary.submit()?)
            .inspect_err(|_| _ = auxiliary.wait_after_error());
    }
    let is_same_run = |left: &PendingInstance<'_>, right: &PendingInstance<'_>| {
        (left.block, left.initial.is_none()) == (right.block, right.initial.is_none())
            && left.address + left.footprint as u64 == right.address
            && (left.initial.is_none() || left.footprint.max(right.footprint) <= SMALL_WRITE_BYTES)
    };
    for run in instances.chunk_by(is_same_run) {
        let (first, len) = (&run[0], run.iter().map(|instance| instance.footprint).sum());
        // SAFETY: the run is allocated, and is not freed before its work has ended.
        let to =
            unsafe { DeviceSlice::new(first.address, len, Memory::Allocated(first.placement)) };
        let owned: OwnedBytes = match (&first.initial, run.len()) {
            (None, _) => {
                copier.zero(encoder, to)?;
                continue;
            }
            (Some(initial), 1) => Arc::new(SharedBytes(initial.clone())),
            _ => Arc::new(pack_values(run, len)?),
        };
        let source = Source::Owned(&owned);
        copier.write(encoder, to.slice(0, source.bytes().len()), source)?;
    }
    Ok(())
}

fn pack_values(run: &[PendingInstance<'_>], len: usize) -> Result<Vec<u8>> {
    let mut packed = Vec::new();
    packed.try_reserve_exact(len).map_err(|_| host_memory_error(len))?;
    for instance in run {
        let end = packed.len() + instance.footprint;
        packed.extend_from_slice(instance.initial.as_deref().map_or(&[], |initial| initial));
        packed.resize(end, 0);
    }
    Ok(packed)
}
