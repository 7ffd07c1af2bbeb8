//! Parts that a context creates on demand and releases at teardown, such as handle caches.

use std::any::{Any, TypeId};
use std::sync::Arc;

use crate::backend::driver::Driver;
use crate::error::Result;
use crate::sync::Mutex;

pub(super) trait Service: Any + Send + Sync {
    /// The service's teardown hook. No work is running. It runs again if it fails.
    fn release(&self, driver: &Driver) -> Result<()>;

    /// Returns the numbers of library handles created and destroyed.
    fn count_handles(&self) -> (usize, usize);
}

type ServiceKey = (TypeId, usize);

/// Oldest first.
#[derive(Default)]
pub(super) struct Services(Mutex<Vec<(ServiceKey, Arc<dyn Service>)>>);

impl Services {
    /// The caller has a call in progress, so teardown will see the service.
    pub fn find_or_create<S: Service>(&self, key: usize, create: impl FnOnce() -> S) -> Arc<S> {
        let key = (TypeId::of::<S>(), key);
        let find = |services: &[(ServiceKey, Arc<dyn Service>)]| {
            services.iter().find(|(each, _)| *each == key).map(|(_, service)| service.clone())
        };
        let found = find(&self.0.lock());
        // What `create` holds may be the user's, and is created and dropped with no lock held.
        let service: Arc<dyn Any + Send + Sync> = found.unwrap_or_else(|| {
            let created: Arc<dyn Service> = Arc::new(create());
            let mut services = self.0.lock();
            let existing = find(&services);
            services.extend(existing.is_none().then(|| (key, created.clone())));
            drop(services);
            existing.unwrap_or(created)
        });
        service.downcast().unwrap_or_else(|_| unreachable!("services are keyed by their type"))
    }

    pub fn list(&self) -> Vec<Arc<dyn Service>> {
        self.0.lock().iter().map(|(_, service)| service.clone()).collect()
    }
}
