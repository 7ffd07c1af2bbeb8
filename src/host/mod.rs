//! The host back end: the same library with no driver, for machines without a GPU and for tests.
//!
//! ```
//! use device_global::{LaunchConfig, device_global, host};
//!
//! device_global! { static TOTAL: u32 = 40; }
//!
//! let context = host::attach(&host::NativeContext::new(1))?;
//! let queue = context.create_queue(0)?;
//! let module = host::Module::new().global("TOTAL", 4).kernel("add", |run| {
//!     run.global::<u32>("TOTAL")?.add(0, run.arg(0)?);
//!     Ok(())
//! });
//! let kernel = context.load(module)?.kernel("add")?;
//! // SAFETY: a host kernel checks every access.
//! unsafe { kernel.launch_builder(&queue)?.arg(&2_u32).launch(LaunchConfig::for_num_elems(1))? };
//! assert_eq!(TOTAL.read(&queue)?, 42);
//! # Ok::<(), device_global::Error>(())
//! ```

pub(crate) mod backend;

use std::sync::Arc;

pub use self::backend::module::{Cells, Invocation, Module};
use self::backend::{HostBackend, Native, Owner};
use crate::backend::Code;
use crate::context::{Context, ContextBuilder};
use crate::error::Result;
use crate::format::symbol::mangle;
use crate::image::{Manifest, Source};
use crate::sync::fork::ParentOnly;

/// What a driver's context would be: some devices and their memory. Clones are the same context.
/// It ends when the last clone and the last handle of its attachments are dropped.
#[derive(Clone)]
pub struct NativeContext(ParentOnly<Arc<Owner>>);

impl NativeContext {
    /// Makes a context with this many devices.
    pub fn new(devices: usize) -> Self {
        Self(ParentOnly::new(Arc::new(Owner(Arc::new(Native::new(devices))))))
    }

    /// Ends the context now, as a reset from outside would. Queued work is skipped.
    pub fn end(&self) {
        self.0.0.end();
    }

    /// The number of live allocations, with one for each loaded module on each device.
    pub fn allocations(&self) -> usize {
        self.0.0.memory.len()
    }

    #[cfg(feature = "testing")]
    pub(crate) fn native(&self) -> &Native {
        &self.0.0
    }

    /// Whether the context is current on this thread.
    pub fn is_current(&self) -> bool {
        self.0.0.is_current()
    }
}

impl std::fmt::Debug for NativeContext {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("NativeContext").field(&self.0.0.handle).finish()
    }
}

/// Attaches a host context to the default registry.
pub fn attach(native: &NativeContext) -> Result<Context> {
    builder(native).attach()
}

/// Starts to attach a host context with options.
pub fn builder(native: &NativeContext) -> ContextBuilder {
    let owner = Arc::downgrade(&native.0);
    let find_owner = move || Some(NativeContext(ParentOnly::new(owner.upgrade()?)));
    ContextBuilder::new(HostBackend(native.0.0.clone()))
        .keep_alive(native.clone())
        .find_owner_with(find_owner)
}

impl Source for Module {
    fn code(&self) -> Code<'_> {
        Code::Object(self)
    }

    fn manifest(&self) -> Result<Manifest<'_>> {
        let (slots, constants) = (self.globals.iter(), self.constants.iter());
        let all =
            slots.fold(Manifest::new(), |all, (name, size)| all.slot(name, mangle(name), *size));
        Ok(constants.fold(all, |all, (name, size)| all.constant(name, mangle(name), *size)))
    }
}
