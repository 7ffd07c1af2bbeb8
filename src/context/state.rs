//! The parts that the library keeps for one native context under one registry.

use std::any::Any;
use std::sync::{Arc, Weak};

use super::lifecycle::Lifecycle;
use super::services::Services;
use crate::backend::driver::{ActiveDriver, Driver};
use crate::copy::Copier;
use crate::error::Result;
use crate::image::ImageSet;
use crate::instance::InstanceSet;
use crate::queue::QueueSet;
use crate::registry::Declarations;
use crate::sync::{Mutex, rank};

/// What keeps a native context alive, oldest first. It is empty if the application does that.
#[derive(Clone, Default)]
pub(crate) struct NativeOwner(pub Vec<Arc<dyn Any + Send + Sync>>);

impl Drop for NativeOwner {
    fn drop(&mut self) {
        while self.0.pop().is_some() {}
    }
}

/// Returns an owner of the native context, if that is still alive.
pub(super) type FindOwner = Arc<dyn Fn() -> Option<NativeOwner> + Send + Sync>;

/// Only `find_owner` may keep the native context alive. Otherwise the user's handles do that.
pub(crate) struct ContextState {
    pub driver: Arc<Driver>,
    pub queues: QueueSet,
    pub copier: Arc<Copier>,
    pub instances: Arc<InstanceSet>,
    pub images: ImageSet,
    pub lifecycle: Lifecycle,
    pub(super) services: Services,
    /// Held from taking the retire queue until its contents are released.
    pub(super) reclaim_lock: Mutex<(), rank::Reclaim>,
    /// `None` after teardown, or if the back end has no way.
    pub(super) find_owner: Mutex<Option<FindOwner>>,
    /// The owner in each of the user's handles.
    handle_owners: Mutex<Vec<Weak<NativeOwner>>>,
}

impl ContextState {
    pub(super) fn new(
        driver: Driver,
        declarations: Arc<Declarations>,
        find_owner: Option<FindOwner>,
    ) -> Self {
        let (copier, driver) = (Arc::new(Copier::new(&driver)), Arc::new(driver));
        let instances =
            Arc::new(InstanceSet::new(declarations, copier.clone(), driver.info.devices));
        Self {
            queues: QueueSet::new(&driver),
            images: ImageSet::new(instances.clone(), copier.clone()),
            driver,
            copier,
            instances,
            lifecycle: Lifecycle::default(),
            services: Services::default(),
            reclaim_lock: Mutex::default(),
            find_owner: Mutex::new(find_owner),
            handle_owners: Mutex::default(),
        }
    }

    /// Releases the events and buffers of all work that has ended.
    pub fn release_completed(&self, driver: ActiveDriver<'_>) -> Result<()> {
        self.queues.poll_all(driver)?;
        (0..driver.info.devices)
            .try_for_each(|device| self.instances.release_completed(Some(driver), device))?;
        self.images.release_completed(driver)
    }

    pub(super) fn is_same_native(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.driver.info, &other.driver.info);
        (ours.name, ours.identity) == (theirs.name, theirs.identity)
    }

    pub(super) fn add_handle_owner(&self, owner: &Arc<NativeOwner>) {
        let mut owners = self.handle_owners.lock();
        if owners.len() == owners.capacity() {
            owners.retain(|owner| owner.strong_count() > 0);
        }
        owners.push(Arc::downgrade(owner));
    }

    /// Returns the owner of a live handle or, without one, another that shows that the native
    /// context is alive.
    pub(super) fn find_any_owner(&self) -> Option<Arc<NativeOwner>> {
        let of_handle = self.handle_owners.lock().iter().find_map(Weak::upgrade);
        of_handle.or_else(|| {
            let find_owner = self.find_owner.lock().clone()?;
            find_owner().map(Arc::new)
        })
    }
}
