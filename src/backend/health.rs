//! Whether a context can still run work, and the first error that said that it cannot.

use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, OnceLock};

use hashbrown::HashMap;

use crate::error::{Error, ErrorKind, Result, error};

/// The most images that an error names.
const MAX_LISTED_IMAGES: usize = 8;

type GlobalName = Arc<dyn AsRef<str> + Send + Sync>;

#[derive(Clone, Copy, PartialEq)]
enum Health {
    Ok,
    /// No more work runs, but resources must still be released.
    Faulted,
    /// The native context is gone, with everything in it.
    Lost,
}

#[derive(Default)]
pub(crate) struct HealthMonitor {
    health: AtomicU8,
    first_error: OnceLock<Error>,
    /// A global of each image whose slots are unbound, by the image's id and device. A driver call
    /// can fail under any lock, so this one has no rank.
    unbound_images: parking_lot::Mutex<HashMap<(u64, usize), GlobalName>>,
}

impl HealthMonitor {
    /// Fails with the first fatal error, if there was one.
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        self.first_error.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    #[inline(always)]
    pub fn is_lost(&self) -> bool {
        self.health.load(Ordering::Acquire) == Health::Lost as u8
    }

    #[cold]
    pub fn mark_lost(&self) -> Error {
        self.observe(error!(ContextLost, "the native context was reset or destroyed"))
    }

    /// Stops the context, because `cause` hides when its work ends.
    #[cold]
    pub fn mark_faulted(&self, cause: &Error) -> Error {
        self.observe(match cause.is_fatal() {
            true => cause.clone(),
            false => error!(DeviceFault, "work on the device cannot be waited for: {cause}"),
        })
    }

    /// Returns the error to report for a driver's `error`: after a fatal one, always the first.
    #[cold]
    pub fn observe(&self, error: Error) -> Error {
        let health = match error.kind() {
            ErrorKind::DeviceFault => Health::Faulted,
            ErrorKind::ContextLost => Health::Lost,
            _ => Health::Ok,
        };
        if health == Health::Ok {
            return error;
        }
        let first = self.first_error.get_or_init(|| self.list_unbound_images(error)).clone();
        self.health.fetch_max(health as u8, Ordering::Release);
        first
    }

    /// A launch that skipped `prepare` faults, and the driver does not say why.
    fn list_unbound_images(&self, error: Error) -> Error {
        let unbound = self.unbound_images.lock();
        if unbound.is_empty() || error.kind() != ErrorKind::DeviceFault {
            return error;
        }
        let describe = |(&(id, _), name): (_, &GlobalName)| {
            format!("image {id}, which uses {:?}", (**name).as_ref())
        };
        let images: Vec<_> = unbound.iter().take(MAX_LISTED_IMAGES).map(describe).collect();
        let (count, images) = (unbound.len(), images.join("; "));
        error.append(&format!(
            "; a launch without Image::prepare faults in {count} unbound: {images}"
        ))
    }

    /// `global_name` is one of the image's globals, or `None` once it is bound or unloaded.
    pub fn set_unbound(&self, image_id: u64, device: usize, global_name: Option<GlobalName>) {
        let mut unbound = self.unbound_images.lock();
        match global_name {
            Some(name) => unbound.insert((image_id, device), name),
            None => unbound.remove(&(image_id, device)),
        };
    }
}
