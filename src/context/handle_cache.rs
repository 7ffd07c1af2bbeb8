//! Library handles, such as cuBLAS's, cached for each context.
//!
//! The context owns every handle. A thread remembers only which slot it used last, so its exit has
//! nothing to destroy and cannot race teardown. A lease takes the handle out of its slot with one
//! atomic swap; whoever swaps it out after teardown destroys it.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;

use super::handles::{Context, Queue};
use super::services::Service;
use crate::backend::driver::{ActiveDriver, Driver};
use crate::error::{Result, catch_panic, error, run_all};
use crate::limits;
use crate::queue::{CommandEncoder, PooledEvent, QueueId, QueueState};
use crate::sync::Ordering::{Relaxed, SeqCst};
use crate::sync::fork::{self, ParentOnly};
use crate::sync::{AtomicBool, AtomicCell, AtomicUsize, Condvar, Mutex, rank, thread_local};

/// How to make, rebind and destroy one library's handles. Unless its docs say
/// otherwise, each method runs with the handle's context current.
pub trait HandleKind: Send + Sync + 'static {
    /// The library's handle.
    type Handle: Send + 'static;

    /// Makes a handle for a device of the context.
    fn create(&self, context: &Context, device: usize) -> Result<Self::Handle>;

    /// Sends the handle's work to the queue.
    fn set_queue(&self, handle: &mut Self::Handle, queue: &Queue) -> Result<()>;

    /// Undoes what a lease may have changed in the handle, such as a mode. It runs before every
    /// lease but the handle's first, with any context current.
    fn reset(&self, _handle: &mut Self::Handle) -> Result<()> {
        Ok(())
    }

    /// Destroys the handle, once, when its work has ended.
    fn destroy(&self, handle: Self::Handle) -> Result<()>;

    /// Takes a handle whose context ended without teardown. It must make no driver call, so by
    /// default the handle's destructor does not run.
    fn forget(&self, handle: Self::Handle) {
        std::mem::forget(handle);
    }
}

/// A context's handles of one kind. See [`Context::handle_cache`]. Clones are the same cache.
pub struct HandleCache<K: HandleKind> {
    pool: ParentOnly<Arc<HandlePool<K>>>,
    context: Context,
}

/// The sole use of one handle, until dropped. It may move between threads.
pub struct Lease<'a, K: HandleKind> {
    cache: &'a HandleCache<K>,
    /// `None` only while the lease is dropped.
    cached: Option<Box<CachedHandle<K::Handle>>>,
}

struct CachedHandle<H> {
    handle: H,
    bound_to: Option<QueueId>,
    /// The queue that has the handle's last work.
    last_queue: Option<Arc<QueueState>>,
    /// The end of that work on a per-thread queue, which no other thread could record.
    last_event: Option<PooledEvent>,
    device: usize,
    slot: usize,
}

type Slot<H> = CachePadded<AtomicCell<Option<Box<CachedHandle<H>>>>>;

struct HandlePool<K: HandleKind> {
    kind: K,
    /// `max_handles` slots for each device.
    slots: Box<[Slot<K::Handle>]>,
    max_handles: usize,
    /// The slots of each device that have no handle, the lowest last.
    vacant: Mutex<Vec<Vec<usize>>, rank::HandleSlots>,
    returned: Condvar,
    waiters: AtomicUsize,
    closed: AtomicBool,
    created: AtomicUsize,
    destroyed: AtomicUsize,
}

thread_local! {
    /// The slots that this thread used last, spread over caches by their address.
    static LAST_SLOTS: [Cell<usize>; 16] = const { [const { Cell::new(0) }; 16] };
}

/// `key` tells apart the kinds that one type stands for.
pub(crate) fn find_or_create_cache<K: HandleKind>(
    context: &Context,
    key: usize,
    kind: K,
    max_handles: usize,
) -> Result<HandleCache<K>> {
    limits::check("max_handles", max_handles, limits::MAX_HANDLES)?;
    if max_handles == 0 {
        return Err(error!(InvalidArgument, "max_handles must be at least 1"));
    }
    let state = context.state();
    let (_call, device_count) = (state.driver.begin_call()?, state.driver.info.devices);
    let list_slots = |device| (device * max_handles..(device + 1) * max_handles).rev().collect();
    let pool = state.services.find_or_create(key, || HandlePool {
        kind,
        slots: (0..max_handles * device_count).map(|_| Slot::default()).collect(),
        max_handles,
        vacant: Mutex::new((0..device_count).map(list_slots).collect()),
        returned: Condvar::default(),
        waiters: AtomicUsize::new(0),
        closed: AtomicBool::new(false),
        created: AtomicUsize::new(0),
        destroyed: AtomicUsize::new(0),
    });
    Ok(HandleCache { pool: ParentOnly::new(pool), context: context.clone() })
}

impl<H> CachedHandle<H> {
    #[cold]
    fn record_last_work(&mut self, context: &Context) {
        let state = context.state();
        let record = |queue: &QueueState| {
            let call = state.driver.begin_current_call().ok()?;
            // SAFETY: a per-thread handle is always valid.
            let mut encoder =
                unsafe { CommandEncoder::new(call.driver(), &state.queues, queue) }.ok()?;
            (!encoder.is_capturing())
                .then(|| encoder.submit().inspect_err(|_| _ = encoder.wait_after_error()).ok())?
        };
        self.last_event = self.last_queue.as_deref().and_then(record);
    }

    /// Orders the handle's work on `queue` after its work on the last one, since both use its workspace.
    fn order_after_last_work(&self, driver: ActiveDriver<'_>, queue: &Queue) -> Result<()> {
        let events = match &self.last_queue {
            Some(last) if !last.native.per_thread => {
                queue.state().queues.record_queue_end(driver, last)?
            }
            _ => self.last_event.iter().cloned().collect(),
        };
        if events.is_empty() {
            return Ok(());
        }
        let mut encoder = queue.create_encoder(driver)?;
        // A graph cannot wait for work outside it.
        events.iter().try_for_each(|event| {
            if encoder.is_capturing() { event.wait(driver) } else { encoder.wait_for(event) }
        })
    }
}

impl<K: HandleKind> HandleCache<K> {
    /// Leases a handle that is bound to the queue: the one this thread had last if that is free,
    /// else any free one, else a new one.
    ///
    /// At `max_handles` it fails with [`Exhausted`](crate::ErrorKind::Exhausted) and does not wait.
    #[inline(always)]
    pub fn lease(&self, queue: &Queue) -> Result<Lease<'_, K>> {
        self.lease_within(queue, Duration::ZERO)
    }

    /// Like [`lease`](Self::lease), but at `max_handles` waits up to `timeout` for a handle.
    #[inline(always)]
    pub fn lease_within(&self, queue: &Queue, timeout: Duration) -> Result<Lease<'_, K>> {
        let (state, pool) = (queue.state(), &**self.pool);
        if !Arc::ptr_eq(state, self.context.state()) {
            return Err(error!(WrongContext, "the queue belongs to another context"));
        }
        state.driver.check_usable()?;
        let hint = (std::ptr::from_ref(pool).addr() >> 6) % 16;
        let last = LAST_SLOTS.with(|slots| slots[hint].get());
        let warm = if last < pool.max_handles {
            pool.slots[queue.native().device * pool.max_handles + last].take()
        } else {
            None
        };
        let is_bound = |cached: &CachedHandle<_>| cached.bound_to == Some(queue.queue_state().id());
        if warm.as_deref().is_some_and(is_bound) {
            let mut lease = Lease { cache: self, cached: warm };
            pool.kind.reset(&mut lease)?;
            return Ok(lease);
        }
        let lease = self.bind(queue, warm, timeout).map_err(|error| queue.annotate(error))?;
        LAST_SLOTS.with(|slots| {
            slots[hint]
                .set(lease.cached.as_ref().map_or(0, |cached| cached.slot % pool.max_handles))
        });
        Ok(lease)
    }

    #[cold]
    fn bind(
        &self,
        queue: &Queue,
        warm: Option<Box<CachedHandle<K::Handle>>>,
        timeout: Duration,
    ) -> Result<Lease<'_, K>> {
        let (pool, device) = (&**self.pool, queue.native().device);
        let found = match warm {
            Some(cached) => Ok(cached),
            None => pool.find(device, timeout)?,
        };
        let (mut lease, vacant) = match found {
            Ok(cached) => (Lease { cache: self, cached: Some(cached) }, 0),
            Err(slot) => (Lease { cache: self, cached: None }, slot),
        };
        let call = queue.state().driver.begin_current_call();
        let is_new = lease.cached.is_none();
        if is_new {
            let called = call.as_ref().map_err(Clone::clone);
            let made = called.and_then(|_| {
                catch_panic("creating a handle", || pool.kind.create(&self.context, device))
            });
            let handle = made.inspect_err(|_| {
                pool.vacant.lock()[device].push(vacant);
                pool.returned.notify_all();
            })?;
            pool.created.fetch_add(1, Relaxed);
            lease.cached = Some(Box::new(CachedHandle {
                handle,
                bound_to: None,
                last_queue: None,
                last_event: None,
                device,
                slot: vacant,
            }));
        }
        let call = call?;
        if !is_new {
            pool.kind.reset(&mut lease)?;
        }
        if let Some(cached) =
            lease.cached.as_mut().filter(|cached| cached.bound_to != Some(queue.queue_state().id()))
        {
            cached.order_after_last_work(call.driver(), queue)?;
            cached.bound_to = None;
            catch_panic("binding a handle", || pool.kind.set_queue(&mut cached.handle, queue))?;
            queue.queue_state().has_handles.store(true, Relaxed);
            cached.bound_to = Some(queue.queue_state().id());
            (cached.last_queue, cached.last_event) = (Some(queue.queue_state().clone()), None);
        }
        Ok(lease)
    }
}

impl<K: HandleKind> HandlePool<K> {
    /// Gives a free handle, or else a slot to make one for.
    fn find(
        &self,
        device: usize,
        timeout: Duration,
    ) -> Result<Result<Box<CachedHandle<K::Handle>>, usize>> {
        let deadline = Instant::now().checked_add(timeout);
        let mut vacant = self.vacant.lock();
        // Counted before the search: a lease that ends after it will see that someone waits.
        self.waiters.fetch_add(1, SeqCst);
        let found = loop {
            if let Some(cached) = self.slots[device * self.max_handles..][..self.max_handles]
                .iter()
                .find_map(|slot| slot.take())
            {
                break Ok(Ok(cached));
            }
            if self.closed.load(SeqCst) {
                break Err(error!(TornDown, "the context has been torn down"));
            }
            if let Some(slot) = vacant[device].pop() {
                break Ok(Err(slot));
            }
            match deadline {
                Some(deadline) if Instant::now() >= deadline => {
                    break Err(error!(Exhausted, "all {} handles are leased", self.max_handles));
                }
                Some(deadline) => self.returned.wait_until(&mut vacant, deadline),
                None => self.returned.wait(&mut vacant),
            }
        };
        self.waiters.fetch_sub(1, SeqCst);
        found
    }

    #[cold]
    fn finish_return(&self, driver: &Driver, slot: &Slot<K::Handle>) {
        self.wake_waiters();
        if self.closed.load(SeqCst)
            && let Err(error) = self.destroy(driver, slot)
        {
            tracing::error!(%error, "a handle that outlived teardown could not be destroyed");
        }
    }

    fn wake_waiters(&self) {
        let _vacant = self.vacant.lock();
        self.returned.notify_all();
    }

    fn destroy(&self, driver: &Driver, slot: &Slot<K::Handle>) -> Result<()> {
        let Some(cached) = slot.take() else { return Ok(()) };
        let current = driver.make_current();
        if let Some(error) = current.as_ref().err().filter(|error| !error.is_fatal()) {
            // The next attempt at teardown finds it.
            drop(slot.swap(Some(cached)));
            return Err(error.clone());
        }
        self.destroyed.fetch_add(1, Relaxed);
        let Ok(_current) = current else {
            return catch_panic("forgetting a handle", || {
                self.kind.forget(cached.handle);
                Ok(())
            });
        };
        let CachedHandle { handle, device, .. } = *cached;
        catch_panic("destroying a handle", || self.kind.destroy(handle))
            .map_err(|error| error.on_device(device))
    }
}

impl<K: HandleKind> Service for HandlePool<K> {
    fn release(&self, driver: &Driver) -> Result<()> {
        self.closed.store(true, SeqCst);
        self.wake_waiters();
        run_all(self.slots.iter().map(|slot| self.destroy(driver, slot)))
    }

    fn count_handles(&self) -> (usize, usize) {
        (self.created.load(Relaxed), self.destroyed.load(Relaxed))
    }
}

impl<K: HandleKind> Lease<'_, K> {
    /// Calls the library with the handle's context current. Teardown waits for `work`, and after
    /// teardown this is an error.
    pub fn run<T>(&mut self, work: impl FnOnce(&mut K::Handle) -> T) -> Result<T> {
        let _call = self.cache.context.state().driver.begin_current_call()?;
        Ok(work(self))
    }
}

impl<K: HandleKind> std::ops::Deref for Lease<'_, K> {
    type Target = K::Handle;
    #[inline]
    fn deref(&self) -> &K::Handle {
        &self.cached.as_ref().expect("a lease holds its handle until it is dropped").handle
    }
}

impl<K: HandleKind> std::ops::DerefMut for Lease<'_, K> {
    #[inline]
    fn deref_mut(&mut self) -> &mut K::Handle {
        &mut self.cached.as_mut().expect("a lease holds its handle until it is dropped").handle
    }
}

impl<K: HandleKind> Drop for Lease<'_, K> {
    #[inline(always)]
    fn drop(&mut self) {
        let Some(mut cached) = self.cached.take() else { return };
        if fork::in_child() {
            return std::mem::forget(cached);
        }
        if cached.bound_to.is_some_and(QueueId::is_per_thread) {
            cached.record_last_work(&self.cache.context);
        }
        let pool = &**self.cache.pool;
        let slot = &pool.slots[cached.slot];
        // A swap, not a store: it reads what a searcher or teardown did to this slot, and so sees
        // the flags that they set before. The slot was empty.
        std::mem::forget(slot.swap(Some(cached)));
        if pool.waiters.load(SeqCst) > 0 || pool.closed.load(SeqCst) {
            pool.finish_return(&self.cache.context.state().driver, slot);
        }
    }
}

impl<K: HandleKind> Clone for HandleCache<K> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), context: self.context.clone() }
    }
}

impl<K: HandleKind> std::fmt::Debug for HandleCache<K> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HandleCache")
            .field("max_handles", &self.pool.max_handles)
            .finish_non_exhaustive()
    }
}

impl<K: HandleKind> std::fmt::Debug for Lease<'_, K> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Lease").finish_non_exhaustive()
    }
}
