//! The queues that the library has created.

use super::event::PooledEvent;
use crate::backend::RawQueue;
use crate::backend::driver::ActiveDriver;
use crate::error::{Result, run_all};
use crate::sync::{Mutex, rank};

#[derive(Default)]
pub(crate) struct QueuePool(Mutex<QueuePoolState, rank::QueuePool>);

#[derive(Default)]
struct QueuePoolState {
    all: Vec<RawQueue>,
    free: Vec<FreeQueue>,
    /// Queues that came back without an event for the end of their work. They are not lent again.
    untracked: Vec<RawQueue>,
}

struct FreeQueue {
    raw: RawQueue,
    device: usize,
    /// The end of its last user's work, which the next user must not wait behind.
    busy_until: Option<PooledEvent>,
}

impl QueuePool {
    /// Returns a queue with no work on it, and creates one if none is free.
    pub fn acquire(&self, driver: ActiveDriver<'_>, device: usize) -> Result<RawQueue> {
        let mut state = self.0.lock();
        for (index, queue) in state.free.iter().enumerate().rev() {
            if queue.device == device
                && queue.busy_until.as_ref().map_or(Ok(true), |event| event.is_complete(driver))?
            {
                return Ok(state.free.remove(index).raw);
            }
        }
        driver.create_queue(device).inspect(|&raw| state.all.push(raw))
    }

    pub(super) fn release(&self, raw: RawQueue, device: usize, busy_until: Option<PooledEvent>) {
        self.0.lock().free.push(FreeQueue { raw, device, busy_until });
    }

    pub(super) fn release_untracked(&self, raw: RawQueue) {
        self.0.lock().untracked.push(raw);
    }

    pub fn reserve(&self, driver: ActiveDriver<'_>, device: usize, count: usize) -> Result<()> {
        let mut state = self.0.lock();
        for _ in state.free.iter().filter(|queue| queue.device == device).count()..count {
            let raw = driver.create_queue(device)?;
            state.all.push(raw);
            state.free.push(FreeQueue { raw, device, busy_until: None });
        }
        Ok(())
    }

    /// Returns the ends of the free queues' work, and the queues whose end has yet to be recorded.
    pub(super) fn list_unfinished_work(&self) -> (Vec<PooledEvent>, Vec<RawQueue>) {
        let state = self.0.lock();
        (
            state.free.iter().filter_map(|queue| queue.busy_until.clone()).collect(),
            state.untracked.clone(),
        )
    }

    /// Returns the numbers of queues that are in use and that are free.
    pub fn count_queues(&self) -> (usize, usize) {
        let state = self.0.lock();
        (state.all.len().saturating_sub(state.free.len()), state.free.len())
    }

    /// # Safety
    /// No call uses a pooled queue again.
    pub(super) unsafe fn destroy_all(&self, driver: ActiveDriver<'_>) -> Result<()> {
        let mut state = self.0.lock();
        let all = std::mem::take(&mut *state).all;
        run_all(all.into_iter().map(|raw| {
            let destroyed = driver.release(|backend| {
                // SAFETY: the caller's promise.
                backend.queues().map_or(Ok(()), |queues| unsafe { queues.destroy_queue(raw) })
            });
            destroyed.inspect_err(|_| state.all.push(raw))
        }))
    }
}
