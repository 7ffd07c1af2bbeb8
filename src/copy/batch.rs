//! Many writes, or reads, in as few operations as their layout allows.

use std::ops::Range;

use super::coalesce::{Run, Runs, find_disjoint_writes};
use super::copier::{Copier, Source};
use super::readback::ReadbackBuffer;
use super::scatter::MAX_PIECE_BYTES;
use super::strategy::{MAX_BUFFERED_READ_BYTES, SMALL_WRITE_BYTES, WriteRoute};
use crate::error::{Result, allocate_zeroed};
use crate::memory::{CHUNK_BYTES, DeviceSlice};
use crate::queue::CommandEncoder;

/// Reading this many unused bytes costs about as much as a second copy.
const MAX_GAP_BYTES: u64 = 32 << 10;
/// Fewer writes are sorted in under 0.2 µs, and may merge into one copy.
const MIN_UNMERGED_COUNT: usize = 16;

/// Enqueues writes with the result of doing them in order. `get_bytes` returns the source of the
/// slice with an index, and `get_instance` a number that only slices of its instance have.
#[inline]
pub(crate) fn write_batch<'g, 's>(
    copier: &Copier,
    encoder: &mut CommandEncoder<'g>,
    slices: &[DeviceSlice<'g>],
    get_bytes: impl Fn(usize) -> &'s [u8],
    get_instance: impl Fn(usize) -> usize,
) -> Result<()> {
    // A kernel's store may not reach a `__constant__` variable, so variables get copies.
    let is_piece = |slice: &DeviceSlice<'g>| slice.len() <= MAX_PIECE_BYTES && !slice.is_symbol();
    let count_adjacent =
        || slices.array_windows().filter(|[left, right]| left.end() == right.address()).count();
    if slices.len() >= MIN_UNMERGED_COUNT
        && 2 * count_adjacent() < slices.len()
        && slices.iter().all(is_piece)
        && let Some(indices) = find_disjoint_writes(slices, get_instance)
        && copier.scatter.is_faster(encoder, indices.len())
    {
        let pieces = indices.iter().map(|&index| (slices[usize::from(index)], index));
        return copier
            .scatter_all(encoder, pieces, |index, to| to.copy_from_slice(get_bytes(index.into())));
    }
    let mut plan = Runs::coalesce(slices, |run, next, merged| {
        next.address() < run.slice.end()
            || (next.address() == run.slice.end() && merged.len() <= SMALL_WRITE_BYTES)
    });
    // A later write wins, so one that covers its run makes those before it needless.
    for run in plan.runs.iter_mut().filter(|run| run.members.len() > 1) {
        let members = &mut plan.order[run.members.clone()];
        members.sort_unstable_by_key(|&(_, index)| index);
        run.members.start += members
            .iter()
            .rposition(|&(_, index)| slices[index].len() == run.slice.len())
            .unwrap_or(0);
    }
    let fill = |run: &Run<'g>, merged: &mut [u8]| {
        for (offset, index) in plan.iter_members(run) {
            merged[offset..][..slices[index].len()].copy_from_slice(get_bytes(index));
        }
    };

    let is_piece = |run: &&Run<'g>| is_piece(&run.slice);
    let piece_count = plan.runs.iter().filter(is_piece).count();
    let is_scattered = copier.scatter.is_faster(encoder, piece_count);
    let (mut medium_writes, mut medium_len) = (Vec::new(), 0);
    for run in plan.runs.iter().filter(|run| !(is_scattered && is_piece(run))) {
        if run.members.len() > 1 && run.max_member_len <= SMALL_WRITE_BYTES {
            let mut merged = allocate_zeroed(run.slice.len())?;
            fill(run, &mut merged);
            copier.write(encoder, run.slice, Source::Borrowed(&merged))?;
            continue;
        }
        for (to, bytes) in
            plan.iter_members(run).map(|(_, index)| (slices[index], get_bytes(index)))
        {
            let routes = copier.select_write_routes(encoder, to, Source::Borrowed(bytes));
            if run.members.len() == 1 && routes[0] == WriteRoute::Pinned {
                medium_writes.push((to, bytes));
                medium_len += bytes.len();
            } else {
                copier.write(encoder, to, Source::Borrowed(bytes))?;
            }
        }
    }
    // One by one, many of these would use up the pinned memory.
    if medium_len <= CHUNK_BYTES || !copier.write_through_scratch(encoder, &medium_writes)? {
        medium_writes
            .into_iter()
            .try_for_each(|(to, bytes)| copier.write(encoder, to, Source::Borrowed(bytes)))?;
    }
    let pieces = plan.runs.iter().filter(is_piece).map(|run| (run.slice, run));
    if is_scattered { copier.scatter_all(encoder, pieces, fill) } else { Ok(()) }
}

/// The copies of a batch of reads. Slices that lie close together are fetched by one.
pub(crate) struct ReadPlan<'g>(Runs<'g>);

/// The destinations of a batch of reads, by the index of their slice.
type Destinations<'a, 'b> = &'a mut [&'b mut [u8]];

fn count_bytes(runs: &[Run<'_>]) -> usize {
    runs.iter().map(|run| run.slice.len()).sum()
}

impl<'g> ReadPlan<'g> {
    #[inline]
    pub fn new(slices: &[DeviceSlice<'g>]) -> Self {
        Self(Runs::coalesce(slices, |run, next, merged| {
            next.address() <= run.slice.end() + MAX_GAP_BYTES
                && merged.len() <= CHUNK_BYTES
                && next.len().max(run.max_member_len) <= MAX_BUFFERED_READ_BYTES
        }))
    }

    fn allocate_for(
        &self,
        copier: &Copier,
        encoder: &CommandEncoder<'g>,
        runs: &[Run<'g>],
    ) -> Result<Option<ReadbackBuffer<u8>>> {
        let (len, member_count) =
            (count_bytes(runs), runs.iter().map(|run| run.members.len()).sum());
        ReadbackBuffer::allocate(
            encoder,
            copier.strategy.select_read_routes(len, member_count),
            len,
            runs.len(),
        )
    }

    /// Returns a buffer for all the reads, if they are better enqueued than blocking.
    pub fn allocate_buffer(
        &self,
        copier: &Copier,
        encoder: &CommandEncoder<'g>,
    ) -> Result<Option<ReadbackBuffer<u8>>> {
        self.allocate_for(copier, encoder, &self.0.runs)
    }

    /// Returns the length of the buffer that `enqueue` fills, and the range of each slice in it.
    pub fn lay_out_buffer(&self, slices: &[DeviceSlice<'g>]) -> (usize, Vec<Range<usize>>) {
        let (mut len, mut ranges) = (0, vec![0..0; slices.len()]);
        for run in &self.0.runs {
            for (offset, index) in self.0.iter_members(run) {
                ranges[index] = len + offset..len + offset + slices[index].len();
            }
            len += run.slice.len();
        }
        (len, ranges)
    }

    pub fn enqueue(
        &self,
        copier: &Copier,
        encoder: &mut CommandEncoder<'g>,
        buffer: &ReadbackBuffer<u8>,
    ) -> Result<()> {
        buffer.enqueue_reads(copier, encoder, self.0.runs.iter().map(|run| run.slice))
    }

    /// # Safety
    /// The work of `enqueue` has ended.
    pub unsafe fn distribute(
        &self,
        buffer: &mut ReadbackBuffer<u8>,
        destinations: Destinations<'_, '_>,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            buffer.with_host_bytes(|bytes| self.distribute_runs(&self.0.runs, bytes, destinations))
        }
    }

    /// Copies out the bytes of `runs`, which follow one another in `bytes`.
    fn distribute_runs(
        &self,
        runs: &[Run<'g>],
        mut bytes: &[u8],
        destinations: Destinations<'_, '_>,
    ) {
        for run in runs {
            for (offset, index) in self.0.iter_members(run) {
                let destination = &mut *destinations[index];
                destination.copy_from_slice(&bytes[offset..][..destination.len()]);
            }
            bytes = &bytes[run.slice.len()..];
        }
    }

    /// Blocks for as many runs at a time as fit one buffer, and else for each.
    pub fn read_blocking(
        &self,
        copier: &Copier,
        encoder: &mut CommandEncoder<'g>,
        destinations: Destinations<'_, '_>,
    ) -> Result<()> {
        let mut rest = &self.0.runs[..];
        while let [first, ..] = rest {
            let ends = rest
                .iter()
                .scan(0, |len, run| Some(*len + run.slice.len()).inspect(|&end| *len = end));
            let mut runs = &rest[..ends.take_while(|&end| end <= CHUNK_BYTES).count()];
            let buffer = if runs.len() < self.0.runs.len() {
                self.allocate_for(copier, encoder, runs)?
            } else {
                None
            };
            if let Some(mut buffer) = buffer {
                encoder.run_and_wait(|encoder| {
                    buffer.enqueue_reads(copier, encoder, runs.iter().map(|run| run.slice))
                })?;
                // SAFETY: the reads have ended.
                unsafe {
                    buffer.with_host_bytes(|bytes| self.distribute_runs(runs, bytes, destinations))
                };
            } else if first.members.len() == 1 {
                runs = &rest[..1];
                copier.download(
                    encoder,
                    destinations[self.0.order[first.members.start].1],
                    first.slice,
                )?;
            } else {
                runs = &rest[..1];
                let mut bytes = allocate_zeroed(first.slice.len())?;
                copier.download(encoder, &mut bytes, first.slice)?;
                self.distribute_runs(runs, &bytes, destinations);
            }
            rest = &rest[runs.len()..];
        }
        Ok(())
    }
}
