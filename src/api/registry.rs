//! The methods of a [`Registry`].

use std::sync::Arc;

use bytemuck::Pod;

use super::global::{AnyGlobal, Global};
use super::value::Value;
use crate::context::{Report, list_reports, release_unused_images};
use crate::error::{Result, error};
use crate::limits;
use crate::registry::{Declaration, PERMANENT, Registry};
use crate::sync::{fork, next_unique_id};
use crate::transfer::TargetKind;

impl Default for Registry {
    fn default() -> Self {
        Self::new()
    }
}

impl std::fmt::Debug for Registry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Registry").field("globals", &self.declarations().count_globals()).finish()
    }
}

impl Registry {
    /// Makes an empty registry.
    pub fn new() -> Self {
        Self::from_declarations(Arc::default())
    }

    /// The default registry, which holds every static of [`device_global!`](crate::device_global).
    pub fn global() -> &'static Self {
        Self::get_default()
    }

    /// Registers the host's half of a global. It makes no driver call.
    ///
    /// An image's half may come before or after. Halves that disagree are an error, and so is a
    /// second host half unless both are [shared](Declaration::shared) and equal.
    pub fn register(&self, declaration: Declaration) -> Result<Global> {
        let id = next_unique_id();
        Ok(Global::new(TargetKind::Registered(
            self.declarations().register(declaration, id)?,
            Some(id),
        )))
    }

    /// Registers a global with an initial value, which may be a slice.
    ///
    /// ```
    /// let registry = device_global::Registry::new();
    /// let gain = registry.declare("GAIN", &1.5_f32)?;
    /// let taps = registry.declare("TAPS", vec![0.25_f32; 4].as_slice())?;
    /// assert_eq!((gain.size(), taps.len()), (4, 4));
    /// # Ok::<(), device_global::Error>(())
    /// ```
    pub fn declare<T: Value + ?Sized>(&self, name: &str, initial: &T) -> Result<Global<T>> {
        let bytes = initial.bytes();
        self.register(
            Declaration::new(name, bytes.len()).initial(bytes).typed::<T>().align(T::ALIGNMENT),
        )?
        .cast()
    }

    /// Registers a slice of `len` elements that start as zeros, which costs no host memory.
    pub fn declare_zeroed<E: Pod>(&self, name: &str, len: usize) -> Result<Global<[E]>> {
        self.register(
            Declaration::new(name, len.saturating_mul(size_of::<E>()))
                .typed::<[E]>()
                .align(align_of::<E>()),
        )?
        .cast()
    }

    /// Undoes a registration. With the last one, the global's instances are freed in every context
    /// once their work in flight is over, and its handles give errors.
    ///
    /// It is refused while a loaded image uses the global, and for a static.
    pub fn unregister(&self, global: &dyn AnyGlobal) -> Result<()> {
        fork::check()?;
        release_unused_images();
        let target = global.target();
        let registration = match &target.0 {
            TargetKind::Registered(_, registration) => *registration,
            TargetKind::Static(_) => Some(PERMANENT),
            TargetKind::Variable(_) => None,
        };
        self.declarations()
            .unregister(target.record()?, registration)
            .map_err(|error| error.for_global(target.name()))
    }

    /// Finds a global that the host or a loaded image declares.
    pub fn find(&self, name: &str) -> Result<Global> {
        if let Some(found) = self.lookup(name)? {
            return Ok(found);
        }
        limits::check_name(name)?;
        Err(error!(NotFound, "it is not declared").for_global(name))
    }

    #[inline]
    pub(super) fn lookup(&self, name: &str) -> Result<Option<Global>> {
        self.declarations()
            .with_name(name, |record| Global::new(TargetKind::Registered(record.clone(), None)))
    }

    /// Finds a global by its [host address](Declaration::host_address). A static's is its own address.
    pub fn find_by_address<T: ?Sized>(&self, address: *const T) -> Result<Global> {
        let address = address.addr();
        let (record, registration) = self
            .declarations()
            .find_registration(address)?
            .ok_or_else(|| error!(NotFound, "no global has the host address {address:#x}"))?;
        Ok(Global::new(TargetKind::Registered(record, Some(registration))))
    }

    /// Lists what each context attached to this registry holds, with no driver call.
    pub fn reports(&self) -> Result<Vec<Report>> {
        fork::check()?;
        Ok(list_reports(self.declarations()))
    }
}
