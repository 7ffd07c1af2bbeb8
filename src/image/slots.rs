//! Where an image's slots are on one device, and the fewest copies that fill them.

use smallvec::SmallVec;

use super::symbols::Symbols;
use crate::backend::Memory;
use crate::copy::Copier;
use crate::error::Result;
use crate::format::header::{SlotSymbol, UNBOUND_ADDRESS};
use crate::memory::DeviceSlice;
use crate::queue::CommandEncoder;

/// Marks a word that is a descriptor.
const NO_GLOBAL: u32 = u32::MAX;

#[derive(Default)]
pub(super) struct SlotLayout {
    /// The address and the word count of each copy.
    runs: SmallVec<(u64, usize), 1>,
    /// The words of all copies in turn: a global's index, or else a descriptor.
    words: Vec<(u32, u64)>,
    /// The slots are in constant memory, which only copies may write.
    is_constant: bool,
}

fn count_bytes(symbol: &SlotSymbol<'_>) -> usize {
    8 * (usize::from(symbol.global_index.is_some()) + usize::from(symbol.descriptor.is_some()))
}

/// Returns the address of constant memory, if the image's offsets hold for the loaded module. The
/// first and the last symbol are checked, so the others lie in that module's constant memory.
fn find_constant_base(symbols: Symbols<'_>, slots: &[SlotSymbol<'_>]) -> Result<Option<u64>> {
    let find_base = |slot: Option<&SlotSymbol<'_>>| -> Result<_> {
        let Some(slot @ &SlotSymbol { offset: Some(offset), .. }) = slot else { return Ok(None) };
        let found = symbols.find(&slot.symbol)?;
        let found = found.filter(|found| found.size == Some(count_bytes(slot)));
        Ok(found.and_then(|found| found.address.checked_sub(offset.into())))
    };
    let first = find_base(slots.iter().min_by_key(|slot| slot.offset))?;
    if first.is_none() || slots.len() == 1 {
        return Ok(first);
    }
    let last = find_base(slots.iter().max_by_key(|slot| (slot.offset, count_bytes(slot))))?;
    Ok(first.filter(|_| first == last))
}

impl SlotLayout {
    /// `get_name` returns the name of the global with an index, for errors.
    pub fn locate<'n>(
        symbols: Symbols<'_>,
        slots: &[SlotSymbol<'_>],
        get_name: impl Fn(u32) -> &'n str,
    ) -> Result<Self> {
        let base = find_constant_base(symbols, slots)?;
        let mut located = Vec::with_capacity(slots.len());
        for slot in slots {
            let address = match base.zip(slot.offset) {
                Some((base, offset)) => base + u64::from(offset),
                None => symbols.require(&slot.symbol, count_bytes(slot)).map_err(|error| {
                    error
                        .for_global(slot.global_index.map_or(&slot.symbol, |index| get_name(index)))
                })?,
            };
            located.push((address, slot));
        }
        Ok(Self::coalesce(located))
    }

    pub fn coalesce(mut located: Vec<(u64, &SlotSymbol<'_>)>) -> Self {
        located.sort_unstable_by_key(|&(address, _)| address);
        let mut layout = Self { words: Vec::with_capacity(2 * located.len()), ..Self::default() };
        // Constants share one allocation, so one copy can cover those that touch.
        let is_adjacent = |(address, left): &(u64, &SlotSymbol<'_>),
                           right: &(u64, &SlotSymbol<'_>)| {
            left.is_constant && right.1.is_constant && address + count_bytes(left) as u64 == right.0
        };
        for run in located.chunk_by(is_adjacent) {
            if run.iter().all(|(_, slot)| slot.global_index.is_none()) {
                continue;
            }
            let start = layout.words.len();
            for (_, slot) in run {
                layout.words.extend(slot.global_index.map(|index| (index, UNBOUND_ADDRESS)));
                layout.words.extend(slot.descriptor.map(|word| (NO_GLOBAL, word.get())));
            }
            layout.runs.push((run[0].0, layout.words.len() - start));
            layout.is_constant |= run[0].1.is_constant;
        }
        layout
    }

    pub fn get_first_address(&self) -> Option<u64> {
        self.runs.first().map(|&(address, _)| address)
    }

    /// Finds every slot outside constant memory, since each of those is a run of its own.
    pub fn has_slot_at(&self, address: u64) -> bool {
        self.runs.binary_search_by_key(&address, |&(start, _)| start).is_ok()
    }

    /// Returns the number of copies that a scatter could replace.
    pub fn count_scatter_pieces(&self) -> usize {
        if self.is_constant { 0 } else { self.runs.len() }
    }

    /// Enqueues the copies in which `addresses` differ from `old`, or all if that is unknown.
    ///
    /// # Safety
    /// The module stays loaded until the copies have ended.
    pub unsafe fn write(
        &self,
        copier: &Copier,
        encoder: &mut CommandEncoder<'_>,
        old: Option<&[u64]>,
        addresses: &[u64],
    ) -> Result<()> {
        let words = self.fill_words(addresses);
        let old_words = old.filter(|old| !old.is_empty()).map(|old| self.fill_words(old));
        let (mut writes, mut start) = (SmallVec::<_, 1>::with_capacity(self.runs.len()), 0);
        for &(address, word_count) in &self.runs {
            let range = start..start + word_count;
            start = range.end;
            if old_words.as_ref().is_none_or(|old| old[range.clone()] != words[range.clone()]) {
                // SAFETY: the run lies in the module's variables.
                let to = unsafe { DeviceSlice::new(address, 8 * word_count, Memory::Symbol) };
                writes.push((to, bytemuck::cast_slice(&words[range])));
            }
        }
        copier.write_slots(encoder, &writes, self.is_constant)
    }

    /// Makes every slot fault. If `may_block`, a single copy blocks, which needs no event.
    ///
    /// # Safety
    /// As for `write`.
    pub unsafe fn unbind(
        &self,
        copier: &Copier,
        encoder: &mut CommandEncoder<'_>,
        may_block: bool,
    ) -> Result<()> {
        // SAFETY: the caller's promise. The run lies in the module's variables.
        unsafe {
            match self.runs[..] {
                [(address, word_count)] if may_block => {
                    let to = DeviceSlice::new(address, 8 * word_count, Memory::Symbol);
                    encoder.write_blocking(to, bytemuck::cast_slice(&self.fill_words(&[])))
                }
                _ => self.write(copier, encoder, None, &[]),
            }
        }
    }

    /// Returns the words of all copies. A global that `addresses` lacks is unbound.
    fn fill_words(&self, addresses: &[u64]) -> Vec<u64> {
        let fill =
            |&(index, word): &(u32, u64)| addresses.get(index as usize).map_or(word, |&to| to);
        self.words.iter().map(fill).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_symbol(global_index: Option<u32>, descriptor: u64) -> SlotSymbol<'static> {
        let descriptor = descriptor.try_into().ok();
        SlotSymbol { symbol: "".into(), global_index, descriptor, is_constant: true, offset: None }
    }

    #[test]
    fn covers_adjacent_constants_with_one_copy_and_skips_gaps() {
        let symbols = [(Some(0), 70), (Some(1), 0), (None, 71), (Some(2), 72), (None, 73)]
            .map(|(global_index, descriptor)| create_symbol(global_index, descriptor));
        let layout =
            SlotLayout::coalesce([140, 100, 108, 116, 164].into_iter().zip(&symbols).collect());
        assert_eq!(layout.runs, [(100, 4), (140, 2)]);
        assert_eq!(layout.fill_words(&[10, 11, 12]), [11, 71, 12, 72, 10, 70]);
        let unbound = UNBOUND_ADDRESS;
        assert_eq!(layout.fill_words(&[]), [unbound, 71, unbound, 72, unbound, 70]);
    }

    #[test]
    fn copies_to_each_slot_outside_constant_memory() {
        let symbols =
            [0, 1].map(|index| SlotSymbol { is_constant: false, ..create_symbol(Some(index), 0) });
        let layout = SlotLayout::coalesce([100, 108].into_iter().zip(&symbols).collect());
        assert_eq!(layout.runs, [(100, 1), (108, 1)]);
    }
}
