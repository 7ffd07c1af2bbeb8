//! Lets teardown and unloading wait for the calls in progress, without those calls taking a lock.
//!
//! A call increments a counter and then looks up what it needs. A remover first hides the resource
//! and then drains. Both sides are sequentially consistent, so either the call sees that the
//! resource is gone or the drain sees the call. New calls use the counter that is not being
//! drained, so a drain cannot starve.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crossbeam_utils::CachePadded;

use super::thread::current_thread_id;
use super::{AtomicBool, AtomicU64, AtomicUsize, Condvar, Mutex, fork, rank, thread_local};
use crate::error::{Result, error};

#[derive(Default)]
pub(crate) struct CallTracker {
    is_closed: AtomicBool,
    /// The thread that runs the teardown hooks, whose calls are accepted after `close`.
    exempt_thread: AtomicU64,
    epoch: AtomicUsize,
    call_counts: CachePadded<[AtomicUsize; 2]>,
    is_draining: AtomicBool,
    drain_lock: Mutex<(), rank::Drain>,
    wait_lock: Mutex<()>,
    drained: Condvar,
}

thread_local! {
    static NO_DRAIN_COUNT: Cell<usize> = const { Cell::new(0) };
}

/// Forbids this thread to drain any tracker, and so to wait for a whole context. A call has one,
/// because a drain may be waiting for it, and so does a drop that must not block.
pub(crate) struct NoDrainGuard(PhantomData<*const ()>);

impl NoDrainGuard {
    #[inline(always)]
    pub fn new() -> Self {
        NO_DRAIN_COUNT.with(|count| count.set(count.get() + 1));
        Self(PhantomData)
    }

    /// Fails if this thread has a guard.
    pub fn check_absent() -> Result<()> {
        if NO_DRAIN_COUNT.with(Cell::get) > 0 {
            return Err(error!(
                WouldDeadlock,
                "this thread is inside a prepared launch, an exclusive use or a callback"
            ));
        }
        Ok(())
    }
}

impl Drop for NoDrainGuard {
    #[inline(always)]
    fn drop(&mut self) {
        NO_DRAIN_COUNT.with(|count| count.set(count.get() - 1));
    }
}

/// A call in progress. Whatever the call has found stays allocated until it is dropped.
pub(crate) struct CallGuard<'a> {
    tracker: &'a CallTracker,
    counter: usize,
    _no_drain: NoDrainGuard,
}

impl Drop for CallGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let tracker = self.tracker;
        if tracker.call_counts[self.counter].fetch_sub(1, SeqCst) == 1
            && tracker.is_draining.load(SeqCst)
        {
            tracker.wake_drain();
        }
    }
}

impl CallTracker {
    #[cold]
    fn wake_drain(&self) {
        if !fork::in_child() {
            let _lock = self.wait_lock.lock();
            self.drained.notify_all();
        }
    }

    #[inline(always)]
    pub fn enter(&self) -> Result<CallGuard<'_>> {
        let guard = self.enter_even_if_closed();
        self.check_open().map(|()| guard)
    }

    #[inline(always)]
    pub fn enter_even_if_closed(&self) -> CallGuard<'_> {
        let counter = self.epoch.load(Relaxed) & 1;
        self.call_counts[counter].fetch_add(1, SeqCst);
        CallGuard { tracker: self, counter, _no_drain: NoDrainGuard::new() }
    }

    #[inline(always)]
    pub fn check_open(&self) -> Result<()> {
        if self.is_closed.load(SeqCst) && self.exempt_thread.load(Relaxed) != current_thread_id() {
            return Err(error!(TornDown, "the context has been torn down"));
        }
        Ok(())
    }

    #[cfg(feature = "capi")]
    pub fn has_calls(&self) -> bool {
        self.call_counts.iter().any(|count| count.load(SeqCst) > 0)
    }

    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
    }

    /// Runs `work` with this thread's calls accepted, although the tracker is closed.
    pub fn run_exempt<T>(&self, work: impl FnOnce() -> T) -> T {
        self.exempt_thread.store(current_thread_id(), Relaxed);
        let result = work();
        self.exempt_thread.store(0, Relaxed);
        result
    }

    /// Waits until every call that has begun has ended.
    pub fn drain(&self) {
        let _lock = self.drain_lock.lock();
        self.is_draining.store(true, SeqCst);
        for _ in 0..2 {
            let counter = self.epoch.fetch_add(1, SeqCst) & 1;
            let mut lock = self.wait_lock.lock();
            while self.call_counts[counter].load(SeqCst) != 0 {
                self.drained.wait(&mut lock);
            }
        }
        self.is_draining.store(false, SeqCst);
    }
}
