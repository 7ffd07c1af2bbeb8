//! What is known of one global without the registry's lock.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::declaration::{HostAccess, HostOptions, Storage, natural_alignment};
use crate::error::{Error, Result, error};
use crate::placement::Placement;
use crate::sync::{AtomicBool, next_unique_id};

// In this order, so that the fields that a copy reads share a cache line.
#[repr(C)]
pub(crate) struct GlobalRecord {
    /// Never reused.
    pub id: u64,
    /// The global's index in the registry and in each instance table. It is reused once every
    /// context has removed its instances.
    pub index: u32,
    pub image_scope: bool,
    pub is_constant: bool,
    pub(super) is_removed: AtomicBool,
    /// Two statics have this name and disagree, so neither can be used.
    pub(super) has_conflict: std::sync::atomic::AtomicBool,
    pub size: usize,
    /// Set by the host's first declaration.
    pub(super) options: OnceLock<HostOptions>,
    pub name: Box<str>,
}

impl GlobalRecord {
    pub(super) fn new(name: Box<str>, size: usize, storage: Storage, index: u32) -> Self {
        Self {
            id: next_unique_id(),
            index,
            image_scope: storage == Storage::Module,
            is_constant: storage == Storage::Constant,
            is_removed: AtomicBool::new(false),
            has_conflict: false.into(),
            size,
            options: OnceLock::new(),
            name,
        }
    }

    /// Refers to whichever loaded image has a variable of this name. No table holds it.
    pub fn unbound_variable(name: &str, size: usize) -> Self {
        Self::new(name.into(), size, Storage::Module, 0)
    }

    /// Gives an image's variable the host access that the host has declared for its name.
    pub fn inherit_options(&self, declared: &Self) {
        if let Some(&options) = declared.options.get() {
            self.options.get_or_init(|| options);
        }
    }

    #[inline]
    pub fn is_declared(&self) -> bool {
        self.options.get().is_some()
    }

    #[inline]
    pub fn alignment(&self) -> usize {
        let declared = self.options.get().map(|options| options.alignment.into());
        declared.unwrap_or_else(|| natural_alignment(self.size))
    }

    /// The bytes that an instance takes: a multiple of the alignment, and never 0.
    #[inline]
    pub fn footprint(&self) -> usize {
        let mask = self.alignment() - 1;
        (self.size.max(1) + mask) & !mask
    }

    #[inline]
    pub fn placement(&self) -> Placement {
        self.options.get().map_or(Placement::Device, |options| options.placement)
    }

    #[inline]
    pub fn access(&self) -> HostAccess {
        self.options.get().map_or(HostAccess::ReadWrite, |options| options.access)
    }

    #[inline]
    pub fn is_removed(&self) -> bool {
        self.is_removed.load(SeqCst)
    }

    #[inline]
    pub fn check_usable(&self) -> Result<()> {
        if self.is_removed() {
            return Err(self.annotate(error!(Unregistered, "it has been unregistered")));
        }
        if self.has_conflict.load(Relaxed) {
            return Err(self.annotate(error!(
                Duplicate,
                "two statics have this name; rename one, or make both shared and equal"
            )));
        }
        Ok(())
    }

    #[inline]
    pub fn check_addressable(&self) -> Result<()> {
        if self.is_constant {
            return Err(self.annotate(error!(
                InvalidArgument,
                "a constant has no address, because each module has its own replica; copy to it, \
                 or declare it with DEVICE_GLOBAL"
            )));
        }
        Ok(())
    }

    #[inline]
    pub fn storage(&self) -> Storage {
        match (self.image_scope, self.is_constant) {
            (true, _) => Storage::Module,
            (_, true) => Storage::Constant,
            _ => Storage::Instance,
        }
    }

    /// Compares another description of this global, from `source`.
    #[inline]
    pub fn check_layout(&self, source: &str, size: usize, storage: Storage) -> Result<()> {
        if (self.size, self.storage()) == (size, storage) {
            return Ok(());
        }
        let describe = |size, storage| match storage {
            Storage::Instance => format!("{size} bytes"),
            Storage::Module => format!("{size} bytes in image scope"),
            Storage::Constant => format!("a constant of {size} bytes"),
        };
        let existing = describe(self.size, self.storage());
        Err(self.mismatch_error(&existing, source, &describe(size, storage)))
    }

    #[cold]
    pub(super) fn mismatch_error(&self, existing: &str, source: &str, new: &str) -> Error {
        let first = if self.is_declared() { "the host" } else { "an image" };
        self.annotate(error!(Mismatch, "{first} declares {existing}, but {source} declares {new}"))
    }

    /// Names this global in `error`.
    #[cold]
    pub fn annotate(&self, error: Error) -> Error {
        error.for_global(&self.name)
    }
}

impl AsRef<str> for GlobalRecord {
    fn as_ref(&self) -> &str {
        &self.name
    }
}
