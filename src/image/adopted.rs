//! The slots of the application's own modules, which outlive their images and must then be unbound.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::slots::SlotLayout;
use crate::copy::Copier;
use crate::error::Result;
use crate::instance::ModuleLifetime;
use crate::queue::CommandEncoder;
use crate::sync::{StaticMutex, next_unique_id};

/// Who unloads an image's module.
#[derive(Clone)]
pub(crate) enum Ownership {
    Library,
    /// The application, after the image has been unloaded or its context torn down.
    Application,
    /// The CUDA runtime, with a plugin or at exit.
    #[cfg_attr(not(feature = "capi"), allow(dead_code))]
    Runtime(ModuleLifetime),
    /// The library holds one reference. If there is a `Weak`, the module lives as long as it does;
    /// otherwise it may end with that reference.
    Shared(Option<Weak<dyn Any + Send + Sync>>),
}

impl Ownership {
    pub fn is_borrowed(&self) -> bool {
        matches!(self, Self::Application | Self::Runtime(_))
    }

    pub(super) fn get_lifetime(&self) -> ModuleLifetime {
        match self {
            Self::Library | Self::Shared(_) => ModuleLifetime::Retained,
            Self::Application => ModuleLifetime::Application,
            Self::Runtime(lifetime) => lifetime.clone(),
        }
    }
}

/// A native context's identity, and the address of a module's first slot.
type SlotKey = (u64, u64);

/// The id of each [`ReleasedSlots`], until another image adopts the module, under any registry.
static RELEASED: StaticMutex<BTreeMap<SlotKey, u64>> = StaticMutex::new(BTreeMap::new());

/// Cancels the unbinding of a module that is adopted again, and tells whether any was due.
pub(super) fn cancel_unbinding(identity: u64, layout: &SlotLayout) -> bool {
    layout
        .get_first_address()
        .is_some_and(|address| RELEASED.lock().remove(&(identity, address)).is_some())
}

/// Slots of an unloaded image that still hold addresses.
pub(super) struct ReleasedSlots {
    id: u64,
    key: SlotKey,
    pub device: usize,
    layout: Arc<SlotLayout>,
    pub ownership: Ownership,
    /// Held by the graphs that needed the slots when the image was unloaded.
    pub graph_resource: Option<Weak<dyn Send + Sync>>,
}

impl ReleasedSlots {
    pub fn new(
        identity: u64,
        device: usize,
        layout: &Arc<SlotLayout>,
        ownership: &Ownership,
        graph_resource: Weak<dyn Send + Sync>,
    ) -> Option<Self> {
        let graph_resource = Some(graph_resource).filter(|resource| resource.strong_count() > 0);
        // Any other module may end as soon as its graph does.
        if graph_resource.is_some() && !matches!(ownership, Ownership::Shared(Some(_))) {
            return None;
        }
        let address =
            layout.get_first_address().filter(|_| !matches!(ownership, Ownership::Library))?;
        let (id, key) = (next_unique_id(), (identity, address));
        RELEASED.lock().insert(key, id);
        Some(Self {
            id,
            key,
            device,
            layout: layout.clone(),
            ownership: ownership.clone(),
            graph_resource,
        })
    }

    pub fn is_due(&self) -> bool {
        self.graph_resource.as_ref().is_none_or(|resource| resource.strong_count() == 0)
    }

    pub fn needs_unbinding(&self) -> bool {
        let has_ended = matches!(&self.ownership, Ownership::Shared(Some(module)) if module.strong_count() == 0);
        !has_ended && RELEASED.lock().get(&self.key) == Some(&self.id)
    }

    /// # Safety
    /// No kernel of the module is running, and the library has not released its reference unless
    /// there is a `Weak`.
    pub unsafe fn unbind(
        &self,
        copier: &Copier,
        encoder: &mut CommandEncoder<'_>,
        may_block: bool,
    ) -> Result<()> {
        // SAFETY: the module is loaded, as `Ownership` says.
        let write = |encoder: &mut CommandEncoder<'_>| unsafe {
            self.layout.unbind(copier, encoder, may_block)
        };
        match &self.ownership {
            _ if !self.needs_unbinding() => Ok(()),
            Ownership::Shared(Some(module)) => {
                module.upgrade().map_or(Ok(()), |_module| encoder.run_and_wait(write))
            }
            _ => write(encoder),
        }
    }
}

impl Drop for ReleasedSlots {
    fn drop(&mut self) {
        let mut released = RELEASED.lock();
        if released.get(&self.key) == Some(&self.id) {
            released.remove(&self.key);
        }
    }
}
