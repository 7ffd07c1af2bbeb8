//! Groups the slices of a batch into runs that one copy can cover.

use smallvec::SmallVec;

use crate::memory::DeviceSlice;

const MAX_HASHED_COUNT: usize = 128;

/// Returns the indices of the writes that no later one replaces, if they cannot overlap: each is the
/// only range of its instance, which `get_instance` identifies. It takes a third of a sort's time.
#[inline]
pub(super) fn find_disjoint_writes(
    slices: &[DeviceSlice<'_>],
    get_instance: impl Fn(usize) -> usize,
) -> Option<SmallVec<u8, MAX_HASHED_COUNT>> {
    const EMPTY: u8 = u8::MAX;
    let (mut table, mut indices) = ([EMPTY; 256], SmallVec::new());
    for (index, slice) in slices.iter().enumerate().rev().filter(|(_, slice)| slice.len() > 0) {
        (index < MAX_HASHED_COUNT).then_some(())?;
        let mut bucket = (get_instance(index).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8;
        while table[usize::from(bucket)] != EMPTY
            && get_instance(table[usize::from(bucket)].into()) != get_instance(index)
        {
            bucket = bucket.wrapping_add(1);
        }
        match table[usize::from(bucket)] {
            EMPTY => {
                table[usize::from(bucket)] = index as u8;
                indices.push(index as u8);
            }
            later => {
                let later = slices[usize::from(later)];
                (later.address() <= slice.address() && slice.end() <= later.end()).then_some(())?;
            }
        }
    }
    Some(indices)
}

/// Slices in one allocation, and the bytes from the first to the end of the last.
pub(super) struct Run<'g> {
    pub slice: DeviceSlice<'g>,
    /// A range of [`Runs::order`].
    pub members: std::ops::Range<usize>,
    pub max_member_len: usize,
}

pub(super) struct Runs<'g> {
    /// The address and the index of each slice that is not empty, by address.
    pub order: SmallVec<(u64, usize), 64>,
    pub runs: SmallVec<Run<'g>, 16>,
}

impl<'g> Runs<'g> {
    /// `can_merge` gets a run, the next slice, and the run as it would be with that slice.
    #[inline]
    pub fn coalesce(
        slices: &[DeviceSlice<'g>],
        can_merge: impl Fn(&Run<'g>, DeviceSlice<'g>, DeviceSlice<'g>) -> bool,
    ) -> Self {
        let mut this = Self {
            order: SmallVec::with_capacity(slices.len()),
            runs: SmallVec::with_capacity(slices.len()),
        };
        for (index, slice) in slices.iter().enumerate().filter(|(_, slice)| slice.len() > 0) {
            this.order.push((slice.address(), index));
        }
        this.order.sort_unstable_by_key(|&(address, _)| address);
        for (rank, &(_, index)) in this.order.iter().enumerate() {
            let slice = slices[index];
            if let Some(run) = this.runs.last_mut()
                && let Some(merged) = run.slice.extend_to(slice)
                && can_merge(run, slice, merged)
            {
                (run.slice, run.members.end) = (merged, rank + 1);
                run.max_member_len = run.max_member_len.max(slice.len());
            } else {
                this.runs.push(Run { slice, members: rank..rank + 1, max_member_len: slice.len() });
            }
        }
        this
    }

    /// Returns the offset in `run` and the index of each of its slices.
    #[inline]
    pub fn iter_members(&self, run: &Run<'g>) -> impl Iterator<Item = (usize, usize)> + Clone {
        let start = run.slice.address();
        self.order[run.members.clone()]
            .iter()
            .map(move |&(address, index)| ((address - start) as usize, index))
    }
}
