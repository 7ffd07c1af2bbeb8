//! Finds or starts the state of a native context.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Weak};

use super::attachments::{insert_attachment, list_attachments};
use super::bound::release_unused_images;
use super::handles::{Context, resume_teardown};
use super::lifecycle::Phase;
use super::reclaim::{Trigger, reclaim_if_possible};
use super::state::{ContextState, FindOwner, NativeOwner};
use super::teardown::forget_context;
use crate::backend::Backend;
use crate::backend::driver::Driver;
use crate::error::{ErrorKind, Result, error};
use crate::limits;
use crate::registry::{Observer, Registry};
use crate::sync::fork;

/// Attaches a native context with options, or on a back end of your own.
///
/// [`cuda::builder`](crate::cuda::builder) and [`host::builder`](crate::host::builder) start one.
#[must_use]
pub struct ContextBuilder {
    backend: Box<dyn Backend>,
    owner: NativeOwner,
    find_owner: Option<FindOwner>,
    registry: Option<Registry>,
    queues: usize,
    events: usize,
}

impl std::fmt::Debug for ContextBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ContextBuilder")
            .field("backend", &self.backend.info().name)
            .finish_non_exhaustive()
    }
}

impl ContextBuilder {
    /// Starts from a back end. If its [identity](crate::backend::Info::identity) is attached
    /// already, the first back end goes on serving and this one is dropped.
    pub fn new(backend: impl Backend) -> Self {
        let (owner, find_owner, registry) = Default::default();
        Self { backend: Box::new(backend), owner, find_owner, registry, queues: 0, events: 0 }
    }

    /// Holds `owner`, which keeps the native context alive, for as long as the user holds a handle
    /// of the context. Idle state does not hold it. Earlier owners are held too.
    pub fn keep_alive(mut self, owner: impl Any + Send + Sync) -> Self {
        self.owner.0.push(Arc::new(owner));
        self
    }

    /// Lets the library release the context's memory while the user holds no handle. The attachment
    /// keeps `find_owner` until teardown.
    pub(crate) fn find_owner_with<T: Any + Send + Sync>(
        mut self,
        find_owner: impl Fn() -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        self.find_owner = Some(Arc::new(move || Some(NativeOwner(vec![Arc::new(find_owner()?)]))));
        self
    }

    /// Puts an adaptor around the back end, such as one that counts or fails calls.
    ///
    /// The adaptor keeps the back end's `identity` and `handle`. If it does not, or if `adapt`
    /// panics, the back end may be in use elsewhere, and so the native context is never released.
    pub fn wrap<B: Backend>(mut self, adapt: impl FnOnce(Box<dyn Backend>) -> B) -> Self {
        let (inner, owner) = (self.backend.info(), ManuallyDrop::new(self.owner.clone()));
        self.backend = Box::new(adapt(self.backend));
        let outer = self.backend.info();
        if (inner.identity, inner.handle) == (outer.identity, outer.handle) {
            drop(ManuallyDrop::into_inner(owner));
        } else {
            self.find_owner = None;
        }
        self
    }

    /// Uses this registry in place of [`Registry::global`].
    pub fn registry(mut self, registry: &Registry) -> Self {
        self.registry = Some(registry.clone());
        self
    }

    /// Starts the pool with this many queues for each device, in place of none.
    pub fn queues(mut self, count: usize) -> Self {
        self.queues = count;
        self
    }

    /// Starts the pool with this many events, in place of none.
    pub fn events(mut self, count: usize) -> Self {
        self.events = count;
        self
    }

    /// Attaches. A native context that is already attached to the registry shares its values.
    pub fn attach(self) -> Result<Context> {
        fork::check()?;
        fork::watch();
        let driver = Driver::new(self.backend);
        let info = &driver.info;
        limits::check("the number of devices", info.devices, limits::MAX_DEVICES)?;
        limits::check("the size of the pool", self.queues.max(self.events), limits::MAX_POOL_SIZE)?;
        if info.devices == 0 || !info.alignment.is_power_of_two() {
            return Err(error!(
                InvalidArgument,
                "a back end needs a device, and a power of two as its alignment"
            ));
        }
        let registry = self.registry.unwrap_or_else(|| Registry::get_default().clone());
        let (declarations, owner) = (registry.declarations().clone(), Arc::new(self.owner));
        let is_in_registry =
            |state: &ContextState| Arc::ptr_eq(&state.instances.declarations, &declarations);
        let new = Arc::new(ContextState::new(driver, declarations.clone(), self.find_owner));
        let list_same_native = || list_attachments(|state| state.is_same_native(&new));
        // A teardown hook that attaches gets the context that it is tearing down.
        let is_in_hook = |state: &Arc<ContextState>| {
            is_in_registry(state) && state.lifecycle.is_torn_down_by_this_thread()
        };
        if let Some(state) = list_same_native().into_iter().find(is_in_hook) {
            return Ok(Context::new(state, registry, owner));
        }
        release_unused_images();
        collect_ended(&new)?;

        // A new state is listed only when nothing can fail, so an error leaves no back end behind.
        declarations.add_observer(Arc::downgrade(&new) as Weak<dyn Observer>);
        loop {
            let same_native = list_same_native();
            let is_open = |state: &&Arc<ContextState>| {
                is_in_registry(state) && state.lifecycle.phase() == Phase::Open
            };
            let existing = same_native.iter().find(is_open);
            let state = existing.unwrap_or(&new);
            let current = state.driver.make_current()?;
            same_native.iter().for_each(|state| resume_teardown(state, &owner, false));
            let reclaimed =
                existing.map_or(Ok(()), |state| reclaim_if_possible(state, Trigger::Implicit));
            let conflicts = |other: &Arc<ContextState>| {
                other.is_same_native(&new)
                    && !same_native.iter().any(|seen| Arc::ptr_eq(seen, other))
            };
            let result = reclaimed.and_then(|()| fill_pools(state, self.queues, self.events));
            if result.is_ok() && (existing.is_some() || insert_attachment(&new, conflicts)) {
                return Ok(Context::new(state.clone(), registry, owner));
            }
            // SAFETY: no other thread has seen the new state.
            let destroyed = unsafe { new.queues.destroy_pools(current.assume_active()) };
            match result {
                Err(error) if error.kind() != ErrorKind::TornDown => {
                    return destroyed.and(Err(error));
                }
                // Another thread has attached or torn down meanwhile.
                _ => destroyed?,
            }
        }
    }
}

/// Forgets the attachments whose native context has ended or been replaced by that of `new`.
fn collect_ended(new: &ContextState) -> Result<()> {
    for state in list_attachments(|_| true)
        .iter()
        .filter(|state| !state.lifecycle.is_torn_down_by_this_thread())
    {
        let (old, info, is_other) =
            (&state.driver.info, &new.driver.info, !state.is_same_native(new));
        let is_replaced =
            is_other && info.handle != 0 && (old.name, old.handle) == (info.name, info.handle);
        state.driver.backend.release_if_abandoned();
        if is_replaced || state.driver.health.is_lost() || state.driver.backend.has_ended() {
            forget_context(state)?;
        }
    }
    Ok(())
}

fn fill_pools(state: &ContextState, queue_count: usize, event_count: usize) -> Result<()> {
    let call = state.driver.begin_current_call()?;
    (0..state.driver.info.devices)
        .try_for_each(|device| state.queues.pool.reserve(call.driver(), device, queue_count))?;
    state.queues.events.reserve(call.driver(), event_count)
}
