//! The typed handle to a global.

use std::marker::PhantomData;

use super::value::Value;
use super::value::access::{Access, ReadWrite};
use crate::context::{Context, Event, Queue};
use crate::error::{Result, error};
use crate::registry::statics::Static;
use crate::transfer::{Target, TargetKind};

/// A handle to a device global that holds a `T`, with host access `A`.
///
/// It names the global in every context of its registry; a [`Queue`] picks the (device, context).
/// The default type, `Global<[u8]>`, is the untyped handle. Dropping a handle changes nothing.
///
/// Handles come from [`device_global!`](crate::device_global), a [`Registry`](crate::Registry),
/// [`Context::find`] and [`Image::variable`](crate::Image::variable).
pub struct Global<T: ?Sized = [u8], A = ReadWrite> {
    pub(super) target: Target,
    marker: PhantomData<fn(&T, A)>,
}

/// A [`Global`] of any type and access.
pub trait AnyGlobal {
    #[doc(hidden)]
    fn target(&self) -> &Target;
}

impl<T: ?Sized, A> AnyGlobal for Global<T, A> {
    #[inline]
    fn target(&self) -> &Target {
        &self.target
    }
}

impl<T: ?Sized, A> Clone for Global<T, A> {
    fn clone(&self) -> Self {
        Self::new(self.target.0.clone())
    }
}

impl<T: ?Sized, A> std::fmt::Debug for Global<T, A> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Global").field("name", &self.name()).field("size", &self.size()).finish()
    }
}

impl<T: ?Sized, A> Global<T, A> {
    pub(crate) const fn new(kind: TargetKind) -> Self {
        Self { target: Target(kind), marker: PhantomData }
    }

    #[doc(hidden)]
    pub const fn from_static(declared: &'static Static) -> Self
    where
        T: bytemuck::Pod,
        A: Access,
    {
        Self::new(TargetKind::Static(declared))
    }

    /// The name that images know the global by.
    pub fn name(&self) -> &str {
        self.target.name()
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.target.size()
    }

    /// Gives a handle of another type, which must fit the global's size. `cast::<[u8]>` always does.
    pub fn cast<U: Value + ?Sized>(&self) -> Result<Global<U, A>> {
        if !U::fits(self.size()) {
            let expected = std::any::type_name::<U>();
            return Err(error!(Mismatch, "its {} bytes are not a {expected}", self.size())
                .for_global(self.name()));
        }
        Ok(Global::new(self.target.0.clone()))
    }

    /// Gives the global's address on the queue's device, making the instance if it is missing.
    /// Later work on that queue is ordered after its initialisation.
    ///
    /// The address is valid until the global is unregistered, its resources are removed, or the
    /// context is torn down; an image-scope global's, until its image is unloaded. Once the
    /// instance is initialised, this takes no lock and allocates nothing. A constant has no address.
    #[inline]
    pub fn address(&self, queue: &Queue) -> Result<u64> {
        queue
            .find_ready_address(self.target.record()?)
            .unwrap_or_else(|| queue.locate_address(&self.target))
    }

    /// Like [`address`](Self::address), but an image-scope global is an error.
    #[inline]
    pub fn get_or_allocate(&self, queue: &Queue) -> Result<u64> {
        self.allocated_record()?;
        self.address(queue)
    }

    /// Gives the event of the initial copy on the queue's device: `None` if the instance has not
    /// been made, or if that copy is complete.
    pub fn init_event(&self, queue: &Queue) -> Result<Option<Event>> {
        let record = self.allocated_record()?;
        let event = queue.context().run(|state, driver| {
            record.check_usable()?;
            state.instances.get_init_event(driver, queue.device(), record)
        });
        Ok(event
            .map_err(|error| record.annotate(queue.annotate(error)))?
            .map(|event| Event::new(queue, Some(event))))
    }

    /// Frees this global's instances in one context. See [`Context::remove_associated_resources`].
    pub fn remove_associated_resources(&self, context: &Context) -> Result<()> {
        let record = self.allocated_record()?;
        context.registry().declarations().check_contains(record)?;
        context.remove_instances(Some(record)).map_err(|error| record.annotate(error))
    }

    #[inline]
    pub(super) fn allocated_record(
        &self,
    ) -> Result<&std::sync::Arc<crate::registry::GlobalRecord>> {
        let record = self.target.record()?;
        if record.image_scope {
            return Err(record
                .annotate(error!(ImageScope, "it lives in its module, and has no allocation")));
        }
        Ok(record)
    }
}
