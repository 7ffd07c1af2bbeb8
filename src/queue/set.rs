//! A context's queues and events, and the resources that their work still uses.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hashbrown::HashMap;

use super::completion::CompletionQueue;
use super::event::{EventPool, PooledEvent};
use super::known::{LoggedCopy, QueueId, QueueState};
use super::pool::QueuePool;
use crate::backend::driver::{ActiveDriver, Driver};
use crate::backend::{NativeQueue, RawQueue};
use crate::error::{Error, ErrorKind, Result, error, run_all};
use crate::memory::{KeepAlive, MemoryPool};
use crate::sync::{AtomicUsize, Mutex, next_unique_id, rank};

/// From this many retained bytes on, a blocking call polls every event in flight.
const MAX_UNPOLLED_BYTES: usize = 4 << 20;
/// The entries that `release_seen_complete` looks at.
const RECENT_COUNT: usize = 32;

/// Keeps a native queue valid.
pub(crate) type QueueOwner = Box<dyn std::any::Any + Send + Sync>;

pub(crate) struct QueueSet {
    pub memory: MemoryPool,
    pub events: Arc<EventPool>,
    pub pool: QueuePool,
    known: Mutex<KnownQueues, rank::KnownQueues>,
    in_flight: Mutex<InFlight, rank::Completions>,
    /// The entries of `in_flight` and their bytes, to be read without its lock.
    in_flight_count: AtomicUsize,
    in_flight_bytes: AtomicUsize,
}

#[derive(Default)]
struct KnownQueues {
    /// A queue leaves this map before its owner may destroy it, so under the lock all are valid.
    live: HashMap<u64, Arc<QueueState>>,
    /// Dropped queues, once for each event of their log.
    dropped: CompletionQueue<Arc<QueueState>>,
    /// Why the end of a dropped queue's work is unknown, so that nothing may be released.
    untracked_work: Option<Error>,
    /// The owners of dropped queues that stay in `live`, because their end could not be recorded.
    owners: Vec<QueueOwner>,
    registered_count: u64,
}

#[derive(Default)]
struct InFlight {
    resources: CompletionQueue<(Vec<KeepAlive>, usize)>,
    /// Used by work that has no event, because the context has faulted.
    until_teardown: Vec<KeepAlive>,
}

impl QueueSet {
    pub fn new(driver: &Arc<Driver>) -> Self {
        Self {
            memory: MemoryPool::new(driver.info.devices),
            events: Arc::new(EventPool::new(driver.clone())),
            pool: QueuePool::default(),
            known: Mutex::default(),
            in_flight: Mutex::default(),
            in_flight_count: AtomicUsize::new(0),
            in_flight_bytes: AtomicUsize::new(0),
        }
    }

    /// # Safety
    /// The description is true, and the queue stays valid until `unregister_queue` or teardown.
    pub unsafe fn register_queue(
        &self,
        driver: ActiveDriver<'_>,
        native: NativeQueue,
        is_pooled: bool,
    ) -> Result<Arc<QueueState>> {
        let mut known = self.known.lock();
        if let Err(error) = known.dropped.sweep(driver, drop) {
            if is_pooled {
                self.pool.release(native.raw, native.device, None);
            }
            return Err(error);
        }
        let (number, bit) = (next_unique_id(), 1 << (known.registered_count % 63));
        let (log, has_handles, has_unlogged_copies) = Default::default();
        let queue = Arc::new(QueueState {
            native,
            number,
            bit,
            log,
            is_pooled,
            has_handles,
            has_unlogged_copies,
        });
        known.registered_count += 1;
        known.live.insert(number, queue.clone());
        Ok(queue)
    }

    /// It does not wait for the queue's work, and takes `owner` if that is the only way to do so later.
    pub fn unregister_queue(
        &self,
        driver: &Driver,
        queue: &Arc<QueueState>,
        owner: &mut Option<QueueOwner>,
    ) {
        let mut known = self.known.lock();
        if known.live.remove(&queue.number).is_none() {
            return;
        }
        let (NativeQueue { raw, device, .. }, mut log) = (queue.native, queue.log.lock());
        let needs_end =
            driver.backend.context_sync().is_none() || queue.has_unlogged_copies.load(Relaxed);
        if queue.is_pooled || needs_end || queue.has_handles.load(Relaxed) {
            let end = driver.make_current().and_then(|current| {
                // SAFETY: teardown clears `known` before it releases anything, and we hold its lock.
                unsafe { self.record_end(current.assume_active(), raw) }
            });
            match end {
                Ok(event) => {
                    let copy = || LoggedCopy { queue: QueueId::unique(), sources: Vec::new() };
                    log.entries.extend(event.iter().map(|event| (event.clone(), copy())));
                    if queue.is_pooled {
                        self.pool.release(raw, device, event);
                    }
                }
                Err(cause) if queue.is_pooled && cause.kind() != ErrorKind::Capturing => {
                    self.pool.release_untracked(raw);
                }
                Err(cause) if needs_end && !cause.is_fatal() && owner.is_some() => {
                    known.live.insert(queue.number, queue.clone());
                    known.owners.extend(owner.take());
                }
                Err(cause) if needs_end && !cause.is_fatal() => {
                    if cause.kind() != ErrorKind::Capturing {
                        driver.health.mark_faulted(&cause);
                    }
                    let error =
                        error!(Driver, "a dropped queue's work cannot be waited for: {cause}");
                    known.untracked_work.get_or_insert(error);
                }
                Err(_) => {}
            }
        }
        for event in log.iter_events().filter(|event| !event.is_seen_complete()) {
            known.dropped.push(event.clone(), queue.clone());
        }
    }

    /// Returns an event for the end of a queue's work, or `None` if it is idle.
    ///
    /// # Safety
    /// The queue is live.
    unsafe fn record_end(
        &self,
        driver: ActiveDriver<'_>,
        queue: RawQueue,
    ) -> Result<Option<PooledEvent>> {
        // SAFETY: the caller's promise.
        unsafe {
            if driver.is_capturing(queue)? {
                return Err(error!(Capturing, "the queue is capturing"));
            }
            let is_idle = driver.is_idle(queue, Duration::ZERO).unwrap_or(false);
            (!is_idle).then(|| self.events.record(driver, queue)).transpose()
        }
    }

    /// Returns events for the work so far on a queue, dropped or not. Captured work has none.
    pub fn record_queue_end(
        &self,
        driver: ActiveDriver<'_>,
        queue: &QueueState,
    ) -> Result<Vec<PooledEvent>> {
        let known = self.known.lock();
        if !known.live.contains_key(&queue.number) {
            return Ok(queue.log.lock().iter_events().cloned().collect());
        }
        // SAFETY: the queue is in `live`.
        match unsafe { self.record_end(driver, queue.native.raw) } {
            Err(error) if error.kind() == ErrorKind::Capturing => Ok(Vec::new()),
            end => Ok(end?.into_iter().collect()),
        }
    }

    /// Adds the end of a queue's work to its log, if some of its copies have no event there.
    pub fn log_queue_end(&self, driver: ActiveDriver<'_>, queue: &QueueState) -> Result<()> {
        let (known, mut log) = (self.known.lock(), queue.log.lock());
        if queue.has_unlogged_copies.load(Relaxed) && known.live.contains_key(&queue.number) {
            // SAFETY: the queue is in `live`.
            let end = unsafe { self.events.record(driver, queue.native.raw) }?;
            log.push(end, LoggedCopy { queue: QueueId::unique(), sources: Vec::new() });
            queue.has_unlogged_copies.store(false, Relaxed);
        }
        Ok(())
    }

    /// Returns the queues, dropped or not, that have any of `bits`.
    pub fn find_by_bits(&self, bits: u64) -> Vec<Arc<QueueState>> {
        let known = self.known.lock();
        let queues =
            known.live.values().chain(known.dropped.entries.iter().map(|(_, queue)| queue));
        queues.filter(|queue| queue.bit & bits != 0).cloned().collect()
    }

    /// Runs `work` on any of the user's queues on `device`, which cannot be dropped meanwhile.
    pub fn with_any_queue<T>(
        &self,
        device: usize,
        work: impl FnOnce(&QueueState) -> T,
    ) -> Option<T> {
        self.known
            .lock()
            .live
            .values()
            .find(|queue| queue.native.device == device)
            .map(|queue| work(queue))
    }

    /// Fails if waiting for the whole context would end a capture.
    pub fn check_no_capture(&self, driver: ActiveDriver<'_>) -> Result<()> {
        if driver.backend.graphs().is_none() {
            return Ok(());
        }
        for queue in self.known.lock().live.values() {
            // SAFETY: the queue is in `live`.
            let is_capturing =
                unsafe { driver.is_capturing(queue.native.raw) }.and_then(|is_capturing| {
                    Ok(is_capturing
                        || (queue.native.per_thread && driver.is_any_thread_capturing()?))
                });
            match is_capturing {
                Ok(false) => {}
                Ok(true) => {
                    return Err(error!(Capturing, "a queue of this context is capturing a graph"));
                }
                Err(error) => return error.ignore_fatal(),
            }
        }
        Ok(())
    }

    /// Tells whether every known queue is idle. Other threads' per-thread queues cannot be asked.
    pub fn are_all_idle(&self, driver: ActiveDriver<'_>) -> Result<bool> {
        self.check_no_capture(driver)?;
        for queue in self.known.lock().live.values() {
            // SAFETY: the queue is in `live`.
            if !unsafe { driver.is_idle(queue.native.raw, Duration::from_micros(100)) }? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Blocks until all work in the context has ended or, without `may_synchronize`, the work of the
    /// known queues and the library's own.
    pub fn wait_until_idle(&self, driver: ActiveDriver<'_>, may_synchronize: bool) -> Result<()> {
        if driver.health.is_lost() {
            return Ok(());
        }
        self.check_no_capture(driver)?;
        if let Some(context) = driver.backend.context_sync().filter(|_| may_synchronize) {
            return driver.release(|_| context.synchronize());
        }
        let (known, (busy_until, untracked)) =
            (self.known.lock(), self.pool.list_unfinished_work());
        let mut events: Vec<_> = known.untracked_work.iter().cloned().map(Err).collect();
        events.extend(known.dropped.iter_events().cloned().chain(busy_until).map(Ok));
        for queue in known.live.values().filter(|queue| queue.native.per_thread) {
            events.extend(queue.log.lock().iter_events().cloned().map(Ok));
        }
        let queues = known.live.values().map(|queue| queue.native.raw).chain(untracked);
        // SAFETY: each queue is in `live` or in the pool.
        events.extend(queues.map(|queue| unsafe { self.events.record(driver, queue) }));
        drop(known);
        events.extend(self.in_flight.lock().resources.iter_events().cloned().map(Ok));
        let waits = events.into_iter().map(|event| event?.wait(driver));
        run_all(waits.map(|waited| waited.or_else(Error::ignore_fatal)))
    }

    /// Keeps `resources`, which hold `bytes` of memory, until `event` is complete or, without one,
    /// until teardown.
    pub(super) fn retain(
        &self,
        event: Option<PooledEvent>,
        resources: Vec<KeepAlive>,
        bytes: usize,
    ) {
        let mut in_flight = self.in_flight.lock();
        let Some(event) = event else { return in_flight.until_teardown.extend(resources) };
        in_flight.resources.push(event, (resources, bytes));
        self.in_flight_count.store(in_flight.resources.entries.len(), Relaxed);
        self.in_flight_bytes.store(self.in_flight_bytes.load(Relaxed) + bytes, Relaxed);
    }

    #[inline]
    pub(super) fn count_in_flight(&self) -> usize {
        self.in_flight_count.load(Relaxed)
    }

    #[inline]
    pub fn retains_much_memory(&self) -> bool {
        self.in_flight_bytes.load(Relaxed) > MAX_UNPOLLED_BYTES
    }

    fn release_in_flight(
        &self,
        poll: impl FnOnce(
            &mut CompletionQueue<(Vec<KeepAlive>, usize)>,
            &mut dyn FnMut((Vec<KeepAlive>, usize)),
        ) -> Result<()>,
    ) -> Result<()> {
        if self.count_in_flight() == 0 {
            return Ok(());
        }
        let resources = &mut self.in_flight.lock().resources;
        let mut bytes = self.in_flight_bytes.load(Relaxed);
        let result = poll(resources, &mut |(_, released_bytes)| bytes -= released_bytes);
        self.in_flight_count.store(resources.entries.len(), Relaxed);
        self.in_flight_bytes.store(bytes, Relaxed);
        result
    }

    /// Releases the resources of the oldest work that has ended, at a constant cost for each.
    pub fn poll(&self, driver: ActiveDriver<'_>) -> Result<()> {
        self.release_in_flight(|resources, release| resources.poll(driver, release))
    }

    /// Releases the resources of all work that has ended.
    pub fn poll_all(&self, driver: ActiveDriver<'_>) -> Result<()> {
        self.release_in_flight(|resources, release| resources.poll_all(driver, release))
    }

    /// Releases the resources of recent work that was seen to end, without asking the driver.
    pub fn release_seen_complete(&self) {
        let _infallible = self.release_in_flight(|resources, release| {
            resources.release_seen_complete(RECENT_COUNT, release);
            Ok(())
        });
    }

    /// Forgets the user's queues and the resources in flight.
    ///
    /// # Safety
    /// No work is running or will run.
    pub unsafe fn clear(&self) {
        let known = std::mem::take(&mut *self.known.lock());
        known.live.values().for_each(|queue| queue.log.lock().entries.clear());
        drop(known);
        let mut in_flight = self.in_flight.lock();
        *in_flight = InFlight::default();
        self.in_flight_count.store(0, Relaxed);
        self.in_flight_bytes.store(0, Relaxed);
    }

    /// # Safety
    /// No call uses a pooled queue or event again.
    pub unsafe fn destroy_pools(&self, driver: ActiveDriver<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.pool.destroy_all(driver).and(self.events.destroy_all()) }
    }
}
