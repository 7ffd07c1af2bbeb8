//! Values that are kept until an event is complete.

use std::collections::VecDeque;

use super::event::PooledEvent;
use crate::backend::driver::ActiveDriver;
use crate::error::Result;

/// A shorter queue is not swept, since `cuEventQuery` takes 1.4 µs.
const MIN_SWEEP_LEN: usize = 16;

/// Entries in the order of their insertion. The polling methods pass each value whose event is
/// complete to `release`.
pub(crate) struct CompletionQueue<T> {
    pub entries: VecDeque<(PooledEvent, T)>,
    len_after_sweep: usize,
}

impl<T> Default for CompletionQueue<T> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), len_after_sweep: 0 }
    }
}

impl<T> CompletionQueue<T> {
    #[inline]
    pub fn push(&mut self, event: PooledEvent, value: T) {
        self.entries.push_back((event, value));
    }

    pub fn iter_events(&self) -> impl Iterator<Item = &PooledEvent> {
        self.entries.iter().map(|(event, _)| event)
    }

    /// Polls every entry if the queue has doubled since the last time, which costs a constant for
    /// each insertion.
    #[inline]
    pub fn sweep(&mut self, driver: ActiveDriver<'_>, release: impl FnMut(T)) -> Result<()> {
        let is_due = self.entries.len() >= (2 * self.len_after_sweep).max(MIN_SWEEP_LEN);
        if is_due { self.poll_all(driver, release) } else { Ok(()) }
    }

    /// Polls the oldest entries, and sweeps so that one stalled queue does not hold back the others.
    pub fn poll(&mut self, driver: ActiveDriver<'_>, mut release: impl FnMut(T)) -> Result<()> {
        while self.entries.front().map_or(Ok(false), |(event, _)| event.is_complete(driver))? {
            self.entries.pop_front().into_iter().for_each(|(_, value)| release(value));
        }
        self.sweep(driver, release)
    }

    pub fn poll_all(&mut self, driver: ActiveDriver<'_>, release: impl FnMut(T)) -> Result<()> {
        let result = self.iter_events().try_for_each(|event| event.is_complete(driver).map(drop));
        self.release_seen_complete(usize::MAX, release);
        self.len_after_sweep = self.entries.len();
        result
    }

    /// Looks at the newest `count` entries, without asking the driver.
    pub fn release_seen_complete(&mut self, count: usize, mut release: impl FnMut(T)) {
        let start = self.entries.len().saturating_sub(count);
        let mut kept_count = start;
        for index in start..self.entries.len() {
            if !self.entries[index].0.is_seen_complete() {
                self.entries.swap(kept_count, index);
                kept_count += 1;
            }
        }
        self.entries.drain(kept_count..).for_each(|(_, value)| release(value));
    }
}
