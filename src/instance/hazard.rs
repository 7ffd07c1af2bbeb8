//! What exclusive uses and plain copies of one instance know of each other.
//!
//! A plain copy leaves only its queue's bit here, and an event in that queue's log. The first
//! exclusive use marks the instance as tracked, and collects the logs that the bits name. From then
//! on, every copy and exclusive use of it locks its [`HazardState`].

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::queue::{CompletionQueue, PooledEvent, QueueId};
use crate::sync::{AtomicU64, Mutex, MutexGuard, current_thread_id, rank, sleep_briefly};

const TRACKED_BIT: u64 = 1 << 63;

#[derive(Default)]
pub(crate) struct HazardTracker {
    bits: AtomicU64,
    state: OnceLock<Box<HazardLock>>,
}

/// A lock that seldom changes threads, since each change also makes the device switch queues.
#[derive(Default)]
struct HazardLock {
    state: Mutex<HazardState, rank::Hazard>,
    /// Only its holder waits for `state`, so that a release wakes no other thread.
    first_waiter: Mutex<(), rank::Hazard>,
    /// Twice the last holder's thread id, plus 1 if that was also the holder before. Only a hint.
    last_holder: std::sync::atomic::AtomicU64,
}

impl HazardLock {
    /// With several waiters, the first polls this often for a holder that keeps returning.
    const POLL_COUNT: usize = 8;

    #[cold]
    fn lock_contended(&self) -> HazardGuard<'_> {
        let uncontended = self.first_waiter.try_lock();
        let poll_count = if uncontended.is_some() { 0 } else { Self::POLL_COUNT };
        let _first_waiter = uncontended.unwrap_or_else(|| self.first_waiter.lock());
        let mut polls = (0..poll_count).take_while(|_| self.last_holder.load(Relaxed) & 1 == 1);
        let polled = polls.find_map(|_| {
            sleep_briefly();
            self.state.try_lock()
        });
        polled.unwrap_or_else(|| self.state.lock())
    }
}

/// The work that the next use of a tracked instance must wait for.
#[derive(Default)]
pub(crate) struct HazardState {
    /// The end of the last exclusive use.
    pub exclusive: Option<(PooledEvent, QueueId)>,
    /// The last plain copy on each queue since then.
    pub copies: CompletionQueue<QueueId>,
}

pub(crate) type HazardGuard<'a> = MutexGuard<'a, HazardState, rank::Hazard>;

impl HazardTracker {
    /// Notes a plain copy by the holder of a queue's log, and tells whether the instance is tracked.
    #[inline]
    pub fn note_copy(&self, queue_bit: u64) -> bool {
        let mut bits = self.bits.load(SeqCst);
        if bits & queue_bit == 0 {
            bits = self.bits.fetch_or(queue_bit, SeqCst);
        }
        bits & TRACKED_BIT != 0
    }

    #[inline]
    pub fn is_tracked(&self) -> bool {
        self.bits.load(SeqCst) & TRACKED_BIT != 0
    }

    /// The first time, returns the bits of the queues that have copied the instance.
    pub fn start_tracking(&self) -> u64 {
        if self.is_tracked() { 0 } else { self.bits.fetch_or(TRACKED_BIT, SeqCst) }
    }

    pub fn lock(&self) -> HazardGuard<'_> {
        let (lock, thread) = (self.state.get_or_init(Box::default), current_thread_id());
        let state = lock.state.try_lock().unwrap_or_else(|| lock.lock_contended());
        let is_repeated = lock.last_holder.load(Relaxed) >> 1 == thread;
        lock.last_holder.store(thread << 1 | u64::from(is_repeated), Relaxed);
        state
    }
}

impl HazardState {
    pub fn set_last_copy(&mut self, queue: QueueId, event: PooledEvent) {
        match self.copies.entries.iter_mut().find(|(_, each)| *each == queue) {
            Some((last, _)) => *last = event,
            None => self.copies.push(event, queue),
        }
    }
}
