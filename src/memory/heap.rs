//! Which parts of a set of blocks are free. It only does arithmetic on addresses.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub(super) struct Heap {
    blocks: BTreeMap<u64, Block>,
    /// Free ranges as address to length. Neighbours in one block are always merged.
    by_address: BTreeMap<u64, u64>,
    /// The same ranges as (length, address), for a best fit.
    by_length: BTreeSet<(u64, u64)>,
    /// The free end of the newest block, as its start. It is in neither map, so that the usual
    /// range is cut with no search.
    tail: Option<(u64, Block)>,
    pub reserved_bytes: u64,
    pub used_bytes: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Block {
    pub base: u64,
    pub len: u64,
    pub number: u32,
}

impl Heap {
    pub fn add_block(&mut self, block: Block) {
        self.blocks.insert(block.base, block);
        self.reserved_bytes += block.len;
        self.close_tail();
        self.tail = Some((block.base, block));
    }

    fn close_tail(&mut self) {
        if let Some((start, block)) = self.tail.take() {
            self.insert_free(start, block.base + block.len - start);
        }
    }

    pub fn blocks(&self) -> impl ExactSizeIterator<Item = Block> {
        self.blocks.values().copied()
    }

    pub fn is_unused(&self, block: Block) -> bool {
        self.tail.is_some_and(|(start, newest)| start == block.base && newest.base == start)
            || self.by_address.get(&block.base) == Some(&block.len)
    }

    /// Removes a block, with whatever is allocated in it.
    pub fn remove_block(&mut self, block: Block) {
        if self.tail.is_some_and(|(_, newest)| newest.base == block.base) {
            self.close_tail();
        }
        let mut used = block.len;
        while let Some((&address, &len)) =
            self.by_address.range(block.base..block.base + block.len).next()
        {
            self.remove_free(address, len);
            used -= len;
        }
        self.blocks.remove(&block.base);
        self.reserved_bytes -= block.len;
        self.used_bytes -= used;
    }

    /// Returns the address of a range, and the number of its block.
    #[inline]
    pub fn allocate(&mut self, len: u64, alignment: u64) -> Option<(u64, u32)> {
        let reused =
            if self.by_length.is_empty() { None } else { self.allocate_from_hole(len, alignment) };
        reused.or_else(|| {
            let (start, block) = self.tail?;
            let address = start.next_multiple_of(alignment);
            (address + len <= block.base + block.len).then_some(())?;
            self.insert_free(start, address - start);
            self.tail = Some((address + len, block));
            self.used_bytes += len;
            Some((address, block.number))
        })
    }

    fn allocate_from_hole(&mut self, len: u64, alignment: u64) -> Option<(u64, u32)> {
        let fits = |&&(free, address): &&(u64, u64)| {
            address.next_multiple_of(alignment) + len <= address + free
        };
        // A few tight ranges are tried for their alignment; any range with room to spare fits.
        let tight = self.by_length.range((len, 0)..).take(8).find(fits);
        let &(free, start) =
            tight.or_else(|| self.by_length.range((len + alignment - 1, 0)..).next())?;
        let address = start.next_multiple_of(alignment);
        self.remove_free(start, free);
        self.insert_free(start, address - start);
        self.insert_free(address + len, start + free - (address + len));
        self.used_bytes += len;
        Some((address, self.block_at(address)?.number))
    }

    /// Frees any part of what was allocated. Does nothing if its block is gone.
    pub fn free(&mut self, address: u64, len: u64) {
        let Some(block) = self.block_at(address) else { return };
        let (mut start, mut end) = (address, address + len);
        if let Some((&before, &free)) = self.by_address.range(block.base..start).next_back()
            && before + free == start
        {
            self.remove_free(before, free);
            start = before;
        }
        if let Some(&free) = self.by_address.get(&end)
            && end < block.base + block.len
        {
            self.remove_free(end, free);
            end += free;
        }
        match &mut self.tail {
            Some((tail, newest)) if *tail == end && newest.base == block.base => *tail = start,
            _ => self.insert_free(start, end - start),
        }
        self.used_bytes -= len;
    }

    fn block_at(&self, address: u64) -> Option<Block> {
        let (_, &block) = self.blocks.range(..=address).next_back()?;
        (address < block.base + block.len).then_some(block)
    }

    fn insert_free(&mut self, address: u64, len: u64) {
        if len > 0 {
            self.by_address.insert(address, len);
            self.by_length.insert((len, address));
        }
    }

    fn remove_free(&mut self, address: u64, len: u64) {
        self.by_address.remove(&address);
        self.by_length.remove(&(len, address));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn ranges_are_aligned_disjoint_and_merge_again(
            steps in prop::collection::vec((1..600_u64, 0..9_u32, any::<prop::sample::Index>(), any::<bool>()), 1..80),
        ) {
            let mut heap = Heap::default();
            // The blocks touch, and must still never be merged.
            let blocks = [1, 2].map(|number| Block { base: 8 + 4096 * u64::from(number), len: 4096, number });
            blocks.into_iter().for_each(|block| heap.add_block(block));
            let mut live: Vec<(u64, u64)> = Vec::new();
            for (len, shift, victim, free) in steps {
                if free && !live.is_empty() {
                    let (address, len) = live.swap_remove(victim.index(live.len()));
                    heap.free(address, len);
                } else if let Some((address, number)) = heap.allocate(len, 1 << shift) {
                    let block = blocks[number as usize - 1];
                    prop_assert_eq!(address % (1 << shift), 0);
                    prop_assert!(block.base <= address && address + len <= block.base + block.len);
                    prop_assert!(live.iter().all(|&(other, size)| other + size <= address || address + len <= other));
                    live.push((address, len));
                }
                prop_assert_eq!(heap.used_bytes, live.iter().map(|range| range.1).sum::<u64>());
            }
            live.into_iter().for_each(|(address, len)| heap.free(address, len));
            prop_assert!(blocks.iter().all(|&block| heap.is_unused(block)));
        }
    }
}
