//! The library's own events, and the pool that they come from.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::backend::driver::{ActiveDriver, Driver};
use crate::backend::{RawEvent, RawQueue};
use crate::error::{Result, run_all};
use crate::sync::{AtomicBool, Mutex, rank};

/// Owns every native event of a context, so that teardown can destroy those still held.
pub(crate) struct EventPool {
    driver: Arc<Driver>,
    is_reusable: bool,
    state: Mutex<EventPoolState, rank::Events>,
}

#[derive(Default)]
struct EventPoolState {
    /// [`RawEvent::NONE`] where there is no native event.
    events: Vec<RawEvent>,
    free_indices: Vec<usize>,
}

/// A recorded event with shared ownership.
#[derive(Clone)]
pub(crate) struct PooledEvent(Arc<RecordedEvent>);

struct RecordedEvent {
    raw: RawEvent,
    index: usize,
    is_seen_complete: AtomicBool,
    pool: Arc<EventPool>,
}

impl EventPool {
    pub(super) fn new(driver: Arc<Driver>) -> Self {
        let is_reusable = driver.backend.reusable_events().is_some();
        Self { driver, is_reusable, state: Mutex::default() }
    }

    /// Grows the pool until `count` events are free. Only reusable events can be created ahead.
    pub fn reserve(&self, driver: ActiveDriver<'_>, count: usize) -> Result<()> {
        let mut state = self.state.lock();
        while self.is_reusable && state.free_indices.len() < count {
            self.grow(driver, &mut state)?;
        }
        Ok(())
    }

    fn grow(&self, driver: ActiveDriver<'_>, state: &mut EventPoolState) -> Result<()> {
        state.events.push(if self.is_reusable { driver.create_event()? } else { RawEvent::NONE });
        state.free_indices.push(state.events.len() - 1);
        Ok(())
    }

    /// # Safety
    /// The queue is live, and of this context.
    pub unsafe fn record(
        self: &Arc<Self>,
        driver: ActiveDriver<'_>,
        queue: RawQueue,
    ) -> Result<PooledEvent> {
        // SAFETY: the caller's promise.
        self.record_with(driver, &mut |event| unsafe { driver.record(queue, event) })
    }

    /// Returns an event from the pool, after passing it to `record`.
    pub(super) fn record_with(
        self: &Arc<Self>,
        driver: ActiveDriver<'_>,
        record: &mut dyn FnMut(&mut RawEvent) -> Result<()>,
    ) -> Result<PooledEvent> {
        let mut state = self.state.lock();
        let index = loop {
            match state.free_indices.pop() {
                Some(index) => break index,
                None => self.grow(driver, &mut state)?,
            }
        };
        // Teardown has destroyed it, and then has more to release.
        if self.is_reusable && state.events[index] == RawEvent::NONE {
            state.events[index] =
                driver.create_event().inspect_err(|_| state.free_indices.push(index))?;
        }
        let raw = state.events[index];
        drop(state);
        let mut event = RecordedEvent {
            raw,
            index,
            is_seen_complete: AtomicBool::new(false),
            pool: self.clone(),
        };
        record(&mut event.raw)?;
        if event.raw != raw {
            self.state.lock().events[index] = event.raw;
        }
        Ok(PooledEvent(Arc::new(event)))
    }

    /// Replaces `event`, and records the same native event again if nothing else holds it.
    ///
    /// # Safety
    /// As for `record`.
    #[inline]
    pub(super) unsafe fn record_over(
        self: &Arc<Self>,
        driver: ActiveDriver<'_>,
        queue: RawQueue,
        event: &mut PooledEvent,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match Arc::get_mut(&mut event.0).filter(|_| self.is_reusable) {
                Some(recorded) => {
                    driver.record(queue, &mut recorded.raw)?;
                    recorded.is_seen_complete.store(false, Release);
                }
                None => *event = self.record(driver, queue)?,
            }
        }
        Ok(())
    }

    /// Returns the numbers of events that are in use and that are free.
    pub fn count_events(&self) -> (usize, usize) {
        let state = self.state.lock();
        let exists = |event: &RawEvent| *event != RawEvent::NONE;
        let free_count =
            state.free_indices.iter().filter(|&&index| exists(&state.events[index])).count();
        (state.events.iter().filter(|event| exists(event)).count() - free_count, free_count)
    }

    /// # Safety
    /// No call uses an event again.
    pub(super) unsafe fn destroy_all(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        run_all(self.state.lock().events.iter_mut().map(|event| unsafe { self.destroy(event) }))
    }

    /// # Safety
    /// The event is of this pool, and is not used again.
    unsafe fn destroy(&self, event: &mut RawEvent) -> Result<()> {
        if *event != RawEvent::NONE {
            // SAFETY: the caller's promise.
            self.driver.release(|backend| unsafe { backend.destroy_event(*event) })?;
            *event = RawEvent::NONE;
        }
        Ok(())
    }
}

impl Drop for RecordedEvent {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        let event = &mut state.events[self.index];
        // SAFETY: this was the last reference. An event that cannot be destroyed stays for teardown.
        if self.pool.is_reusable || unsafe { self.pool.destroy(event) }.is_ok() {
            state.free_indices.push(self.index);
        }
    }
}

impl PooledEvent {
    #[inline]
    pub fn raw(&self) -> RawEvent {
        self.0.raw
    }

    /// Returns a number that no other live event has.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Answers without asking the driver.
    #[inline]
    pub fn is_seen_complete(&self) -> bool {
        self.0.is_seen_complete.load(Acquire)
    }

    /// Returns the native event, which lives as long as `driver` is active.
    #[inline]
    pub(super) fn get_raw(&self, driver: ActiveDriver<'_>) -> RawEvent {
        assert!(std::ptr::eq(&*driver, &*self.0.pool.driver), "the event is of another context");
        self.0.raw
    }

    pub fn is_complete(&self, driver: ActiveDriver<'_>) -> Result<bool> {
        // SAFETY: see `get_raw`.
        if !self.is_seen_complete() && unsafe { driver.is_complete(self.get_raw(driver)) }? {
            self.0.is_seen_complete.store(true, Release);
        }
        Ok(self.is_seen_complete())
    }

    /// Blocks until the event is complete.
    pub fn wait(&self, driver: ActiveDriver<'_>) -> Result<()> {
        if !self.is_seen_complete() {
            // SAFETY: see `get_raw`.
            unsafe { driver.block_on(self.get_raw(driver)) }?;
            self.0.is_seen_complete.store(true, Release);
        }
        Ok(())
    }
}
