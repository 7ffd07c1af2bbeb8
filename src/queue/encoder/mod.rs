//! One call's work on one queue.
//!
//! The encoder runs its operations in order on every queue. Whatever the work uses is passed to it
//! first, and only its destructor decides when that is released: at once if the work has ended,
//! and otherwise with the work's event. Work that has no event, because the call has failed, is
//! waited for.

mod copies;
mod dependencies;

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

pub(crate) use self::copies::OwnedBytes;
use super::event::PooledEvent;
use super::known::{QueueId, QueueState};
use super::set::QueueSet;
use crate::backend::driver::ActiveDriver;
use crate::backend::{RawEvent, RawQueue, Submission};
use crate::error::{Result, error};
use crate::memory::{DeviceSlice, KeepAlive, TemporaryBuffer};

/// A call that retains more than this first releases what has completed. A few small resources are
/// left alone, since their owners are about to wait for them.
const MAX_UNPOLLED_BYTES: usize = 64 << 10;
const MAX_UNPOLLED_COUNT: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum QueueKind {
    InOrder,
    /// Barriers order the work with all else on the queue.
    OutOfOrder,
    /// Out of order, in an event-based call. See `dependencies`.
    Unordered,
    /// From the pool, so none of the user's work is on it.
    Auxiliary,
}

/// What is known of the work that this encoder has enqueued.
enum Progress {
    /// None is pending, or none that needs an event.
    Complete,
    Unrecorded,
    /// The last operation has returned this event, which `submit` has yet to.
    Returned(PooledEvent),
    Recorded(PooledEvent),
}

/// What an unordered encoder's next operation waits for, besides the one before it.
#[derive(Default)]
struct Dependencies {
    wait_list: SmallVec<RawEvent, 2>,
    /// Keeps the library's events in `wait_list` alive.
    pooled: Vec<PooledEvent>,
}

pub(crate) struct CommandEncoder<'g> {
    driver: ActiveDriver<'g>,
    queues: &'g QueueSet,
    queue: RawQueue,
    queue_id: QueueId,
    device: usize,
    kind: QueueKind,
    is_capturing: bool,
    progress: Progress,
    retained: Vec<KeepAlive>,
    retained_bytes: usize,
    /// The sources of small writes. It is never reallocated.
    sources: Vec<u8>,
    dependencies: Dependencies,
}

impl<'g> CommandEncoder<'g> {
    #[inline(always)]
    fn create(
        driver: ActiveDriver<'g>,
        queues: &'g QueueSet,
        queue: (RawQueue, QueueId),
        device: usize,
        kind: QueueKind,
    ) -> Self {
        Self {
            driver,
            queues,
            queue: queue.0,
            queue_id: queue.1,
            device,
            kind,
            is_capturing: false,
            progress: Progress::Complete,
            retained: Vec::new(),
            retained_bytes: 0,
            sources: Vec::new(),
            dependencies: Dependencies::default(),
        }
    }

    /// Begins work on a user's queue, which the caller knows is not capturing.
    ///
    /// # Safety
    /// The queue is registered with `queues` for `'g`.
    #[inline(always)]
    pub unsafe fn uncaptured(
        driver: ActiveDriver<'g>,
        queues: &'g QueueSet,
        queue: &QueueState,
    ) -> Self {
        let kind = if queue.native.in_order { QueueKind::InOrder } else { QueueKind::OutOfOrder };
        Self::create(driver, queues, (queue.native.raw, queue.id()), queue.native.device, kind)
    }

    /// Begins work on a user's queue.
    ///
    /// # Safety
    /// As for `uncaptured`.
    #[inline(always)]
    pub unsafe fn new(
        driver: ActiveDriver<'g>,
        queues: &'g QueueSet,
        queue: &QueueState,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let mut encoder = Self::uncaptured(driver, queues, queue);
            encoder.is_capturing = driver.is_capturing(encoder.queue)?;
            Ok(encoder)
        }
    }

    /// Begins work on an in-order queue of device 0 that the library sees for this call only.
    /// `get_identity` returns a number that no other queue has had.
    ///
    /// # Safety
    /// The queue is live for `'g`, and of this context, which offers `ContextSync`.
    #[cfg(feature = "capi")]
    pub unsafe fn unregistered(
        driver: ActiveDriver<'g>,
        queues: &'g QueueSet,
        queue: RawQueue,
        get_identity: impl FnOnce() -> Result<u64>,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let is_capturing = unsafe { driver.is_capturing(queue) }?;
        let id = if is_capturing { QueueId::unique() } else { QueueId::native(get_identity()?) };
        let mut encoder = Self::create(driver, queues, (queue, id), 0, QueueKind::InOrder);
        encoder.is_capturing = is_capturing;
        Ok(encoder)
    }

    /// Begins work on an idle queue from the pool.
    pub fn auxiliary(
        driver: ActiveDriver<'g>,
        queues: &'g QueueSet,
        device: usize,
    ) -> Result<Self> {
        let queue = (queues.pool.acquire(driver, device)?, QueueId::unique());
        Ok(Self::create(driver, queues, queue, device, QueueKind::Auxiliary))
    }

    /// Begins work on an idle queue of the same device, if the back end can create one.
    pub fn acquire_auxiliary_queue(&self) -> Result<Option<Self>> {
        let has_queues = self.driver.backend.queues().is_some();
        has_queues.then(|| Self::auxiliary(self.driver, self.queues, self.device)).transpose()
    }

    /// Runs `work` away from this queue and its capture, and blocks until it has ended.
    pub fn run_on_auxiliary_queue<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut auxiliary = self.acquire_auxiliary_queue()?;
        let encoder = auxiliary.as_mut().unwrap_or(self);
        encoder.refuse_capture("work outside the graph, with no queue for it,")?;
        let value = work(encoder)?;
        encoder.submit_and_wait().map(|()| value)
    }

    /// Runs `work` on this queue and waits for it, so that its resources are released at once.
    pub fn run_and_wait(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.refuse_capture("a blocking copy")?;
        if self.is_unordered() {
            self.submit_and_wait()?;
        }
        let kind = if self.is_auxiliary() { QueueKind::InOrder } else { self.kind };
        let mut nested =
            Self::create(self.driver, self.queues, (self.queue, self.queue_id), self.device, kind);
        work(&mut nested).and_then(|()| nested.submit_and_wait())
    }

    #[inline(always)]
    pub fn driver(&self) -> ActiveDriver<'g> {
        self.driver
    }

    #[inline(always)]
    pub fn queues(&self) -> &'g QueueSet {
        self.queues
    }

    #[inline(always)]
    pub fn queue_id(&self) -> QueueId {
        self.queue_id
    }

    #[inline(always)]
    pub fn device(&self) -> usize {
        self.device
    }

    #[inline(always)]
    pub fn is_capturing(&self) -> bool {
        self.is_capturing
    }

    #[inline(always)]
    pub fn is_auxiliary(&self) -> bool {
        self.kind == QueueKind::Auxiliary
    }

    #[inline(always)]
    pub fn has_unsubmitted_work(&self) -> bool {
        matches!(self.progress, Progress::Unrecorded | Progress::Returned(_))
    }

    pub fn is_queue_idle(&self, timeout: Duration) -> Result<bool> {
        // SAFETY: the queue is live for `'g`. An idle one tells nothing of a wait list.
        Ok(!self.is_unordered() && unsafe { self.driver.is_idle(self.queue, timeout) }?)
    }

    #[inline(always)]
    pub fn refuse_capture(&self, operation: &str) -> Result<()> {
        if self.is_capturing {
            return Err(error!(
                Capturing,
                "{operation} is not possible while the queue is capturing a graph"
            ));
        }
        Ok(())
    }

    /// Orders later work on the queue after `event`.
    #[inline]
    pub fn wait_for(&mut self, event: &PooledEvent) -> Result<()> {
        if event.is_seen_complete() {
            return Ok(());
        }
        if self.is_unordered() {
            self.dependencies.pooled.push(event.clone());
        }
        // SAFETY: see `get_raw`.
        unsafe { self.wait_for_raw(event.get_raw(self.driver)) }
    }

    /// Like `wait_for`, but does nothing if `event` was recorded on this queue.
    #[inline]
    pub fn wait_for_queue(&mut self, queue: QueueId, event: &PooledEvent) -> Result<()> {
        if queue == self.queue_id { Ok(()) } else { self.wait_for(event) }
    }

    /// # Safety
    /// The event is of this context or a peer, and is live; in an event-based call, until the
    /// encoder is dropped.
    pub unsafe fn wait_for_raw(&mut self, event: RawEvent) -> Result<()> {
        if self.is_unordered() {
            self.dependencies.wait_list.push(event);
            return Ok(());
        }
        if let Progress::Returned(_) = self.progress {
            self.progress = Progress::Unrecorded;
        }
        // SAFETY: the caller's promise.
        unsafe { self.driver.wait(self.queue, event) }
    }

    /// Keeps a resource that holds `bytes` of memory until the work has ended or, during a capture,
    /// until the graph is destroyed.
    pub fn retain(&mut self, resource: KeepAlive, bytes: usize) -> Result<()> {
        if self.is_capturing {
            let resource = self.queues.memory.retired.lend_to_graph(resource);
            // SAFETY: the queue is live for `'g`.
            return unsafe { self.driver.keep_with_graph(self.queue, resource) };
        }
        let polled = if bytes > MAX_UNPOLLED_BYTES {
            self.queues.poll(self.driver)
        } else {
            self.poll_backlog()
        };
        self.retained.push(resource);
        self.retained_bytes += bytes;
        polled
    }

    fn poll_backlog(&self) -> Result<()> {
        let is_backlogged =
            self.retained.is_empty() && self.queues.count_in_flight() >= MAX_UNPOLLED_COUNT;
        if is_backlogged { self.queues.poll(self.driver) } else { Ok(()) }
    }

    pub fn retain_buffer(&mut self, buffer: &TemporaryBuffer) -> Result<DeviceSlice<'g>> {
        // SAFETY: the buffer is retained below, or the slice is not returned.
        let slice = unsafe { buffer.as_device_slice() };
        self.retained_bytes += slice.len();
        self.retain(buffer.owner.clone(), 0).map(|()| slice)
    }

    /// Exchanges the buffer for the sources of small writes, which lets calls on one queue share it.
    ///
    /// # Safety
    /// The buffer taken out is kept until this queue's work so far has ended.
    #[inline(always)]
    pub unsafe fn swap_sources(&mut self, sources: &mut Vec<u8>) {
        std::mem::swap(&mut self.sources, sources);
    }

    /// Enqueues one operation, after all that came before.
    #[inline(always)]
    pub fn enqueue(&mut self, operation: impl FnOnce(Submission<'_>) -> Result<()>) -> Result<()> {
        match self.kind {
            QueueKind::Unordered => return self.enqueue_unordered(operation),
            QueueKind::OutOfOrder => self.wait_for(&self.record_event()?)?,
            QueueKind::InOrder | QueueKind::Auxiliary => {}
        }
        operation(self.queue.into())?;
        self.progress = Progress::Unrecorded;
        Ok(())
    }

    fn record_event(&self) -> Result<PooledEvent> {
        // SAFETY: the queue is live for `'g`.
        unsafe { self.queues.events.record(self.driver, self.queue) }
    }

    /// Returns an event for all work so far. The queue must not be capturing.
    pub fn submit(&mut self) -> Result<PooledEvent> {
        let event = match &self.progress {
            _ if self.is_unordered() => self.join_unordered()?,
            Progress::Returned(event) => event.clone(),
            _ => self.record_event()?,
        };
        self.finish_submission(&event).map(|()| event)
    }

    /// Returns an event for all work so far, which `submit` returns too unless more work follows.
    #[inline]
    pub fn record_progress(&mut self) -> Result<PooledEvent> {
        if self.is_unordered() {
            return self.join_unordered();
        }
        if let Progress::Returned(event) = &self.progress {
            return Ok(event.clone());
        }
        self.record_event().inspect(|event| self.progress = Progress::Returned(event.clone()))
    }

    /// Like `submit`, but replaces an earlier event of this queue.
    #[inline(always)]
    pub fn submit_over(&mut self, event: &mut PooledEvent) -> Result<()> {
        match &self.progress {
            Progress::Returned(returned) => *event = returned.clone(),
            // SAFETY: the queue is live for `'g`.
            _ => unsafe { self.queues.events.record_over(self.driver, self.queue, event) }?,
        }
        self.finish_submission(event)
    }

    #[inline(always)]
    fn finish_submission(&mut self, event: &PooledEvent) -> Result<()> {
        if self.kind == QueueKind::OutOfOrder {
            self.wait_for(event)?;
        }
        self.progress = Progress::Recorded(event.clone());
        Ok(())
    }

    /// Blocks until all work on the queue has ended.
    pub fn submit_and_wait(&mut self) -> Result<()> {
        let event = self.submit()?;
        // If the wait fails, the destructor must wait again.
        self.progress = if self.is_unordered() {
            Progress::Returned(event.clone())
        } else {
            Progress::Unrecorded
        };
        event.wait(self.driver)?;
        self.progress = Progress::Complete;
        Ok(())
    }

    /// Blocks until the work that this encoder has enqueued has ended.
    pub fn wait_unless_complete(&mut self) -> Result<()> {
        if matches!(self.progress, Progress::Complete) { Ok(()) } else { self.submit_and_wait() }
    }

    /// Ends work whose event nobody needs, such as a launch.
    #[inline(always)]
    pub fn submit_without_event(&mut self) -> Result<()> {
        let needs_event = self.kind != QueueKind::InOrder
            || !self.retained.is_empty()
            || !self.sources.is_empty();
        match self.progress {
            Progress::Complete | Progress::Recorded(_) => Ok(()),
            // The work will run, so an error would have a retry run it twice.
            _ if needs_event && !self.is_capturing => {
                self.submit().map(drop).or_else(|_| self.wait_after_error())
            }
            _ => {
                self.progress = Progress::Complete;
                Ok(())
            }
        }
    }

    /// Blocks until the work on the queue has ended. If that fails, the context is faulted.
    #[cold]
    pub fn wait_after_error(&mut self) -> Result<()> {
        if self.is_capturing {
            return Ok(());
        }
        if self.is_unordered() {
            self.dependencies.wait_list.clear();
            if matches!(self.progress, Progress::Complete) {
                return Ok(());
            }
        }
        self.submit_and_wait().map_err(|cause| self.driver.health.mark_faulted(&cause))
    }

    #[inline(never)]
    fn release_resources(&mut self) {
        // The call is already failing, and a fault is remembered for the next one.
        let is_lost = self.has_unsubmitted_work() && self.wait_after_error().is_err();
        let event = match std::mem::replace(&mut self.progress, Progress::Complete) {
            Progress::Recorded(event) if !event.is_seen_complete() => Some(event),
            _ => None,
        };
        if !self.sources.is_empty() {
            self.retained.push(Arc::new(std::mem::take(&mut self.sources)));
        }
        if (is_lost || event.is_some()) && !self.retained.is_empty() {
            self.queues.retain(
                event.clone(),
                std::mem::take(&mut self.retained),
                self.retained_bytes,
            );
        }
        match self.kind {
            QueueKind::Auxiliary if is_lost => self.queues.pool.release_untracked(self.queue),
            QueueKind::Auxiliary => self.queues.pool.release(self.queue, self.device, event),
            _ => {}
        }
    }
}

impl Drop for CommandEncoder<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.has_unsubmitted_work()
            || self.is_auxiliary()
            || !self.retained.is_empty()
            || !self.sources.is_empty()
        {
            self.release_resources();
        }
    }
}
