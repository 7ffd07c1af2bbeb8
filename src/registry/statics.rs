//! Globals declared by `device_global!`, which reach the default registry without being touched.

use std::sync::{Arc, OnceLock};

use super::declaration::{Declaration, HostAccess, Storage};
use super::declarations::{Declarations, PERMANENT};
use super::element::TypeName;
use super::record::GlobalRecord;
use crate::error::{ErrorKind, Result};
use crate::placement::Placement;

/// What the macro knows of a static. Its options are applied as method calls.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct StaticOptions {
    name: &'static str,
    size: usize,
    type_alignment: usize,
    type_name: TypeName,
    alignment: usize,
    placement: Placement,
    access: HostAccess,
    shared: bool,
    storage: Storage,
}

#[allow(missing_docs)]
impl StaticOptions {
    pub const fn new<T>(name: &'static str, access: HostAccess) -> Self {
        assert!(align_of::<T>() <= crate::limits::MAX_ALIGNMENT, "the type is aligned past 4096");
        Self {
            name,
            size: size_of::<T>(),
            type_alignment: align_of::<T>(),
            type_name: TypeName::of::<T>(),
            alignment: 1,
            placement: Placement::Device,
            access,
            shared: false,
            storage: Storage::Instance,
        }
    }

    pub const fn name(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    pub const fn align(self, alignment: usize) -> Self {
        assert!(
            alignment.is_power_of_two() && alignment <= crate::limits::MAX_ALIGNMENT,
            "the alignment must be a power of two up to 4096"
        );
        Self { alignment, ..self }
    }

    pub const fn placement(self, placement: Placement) -> Self {
        Self { placement, ..self }
    }

    pub const fn shared(self) -> Self {
        Self { shared: true, ..self }
    }

    pub const fn image_scope(self) -> Self {
        Self { storage: Storage::Module, ..self }
    }

    pub const fn constant(self) -> Self {
        Self { storage: Storage::Constant, ..self }
    }
}

#[doc(hidden)]
pub struct Static {
    options: StaticOptions,
    initial: fn() -> Option<&'static [u8]>,
    /// The address of the user's static.
    host_address: fn() -> usize,
    record: OnceLock<Result<Arc<GlobalRecord>>>,
}

#[doc(hidden)]
pub struct Listed(pub &'static Static);

inventory::collect!(Listed);

impl Static {
    #[allow(missing_docs)]
    pub const fn new(
        options: StaticOptions,
        initial: fn() -> Option<&'static [u8]>,
        host_address: fn() -> usize,
    ) -> Self {
        Self { options, initial, host_address, record: OnceLock::new() }
    }

    pub(crate) fn name(&self) -> &'static str {
        self.options.name
    }

    pub(crate) fn size(&self) -> usize {
        self.options.size
    }

    #[inline]
    pub(crate) fn record(&self) -> Result<&Arc<GlobalRecord>> {
        match self.record.get() {
            Some(Ok(record)) => Ok(record),
            _ => self.register(default_declarations()).as_ref().map_err(Clone::clone),
        }
    }

    #[cold]
    fn register(&self, registry: &Declarations) -> &Result<Arc<GlobalRecord>> {
        let options = self.options;
        self.record.get_or_init(|| {
            let registered = registry.register(
                Declaration {
                    name: options.name.into(),
                    size: options.size,
                    initial_address: 0,
                    host_address: (self.host_address)(),
                    storage: options.storage,
                    initial: (self.initial)().map(|bytes| Ok(bytes.into())),
                    type_name: options.type_name,
                    alignment: options.alignment.max(options.type_alignment),
                    placement: options.placement,
                    access: options.access,
                    shared: options.shared,
                },
                PERMANENT,
            );
            // Link order chose the first of two statics, so it must not win.
            if let Err(error) = &registered
                && matches!(error.kind(), ErrorKind::Duplicate | ErrorKind::Mismatch)
            {
                registry.mark_conflict(options.name);
            }
            registered
        })
    }
}

/// Returns the default registry's table, which starts with every static.
pub(super) fn default_declarations() -> &'static Arc<Declarations> {
    static DEFAULT: OnceLock<Arc<Declarations>> = OnceLock::new();
    DEFAULT.get_or_init(|| {
        let declarations = Arc::default();
        for Listed(listed) in inventory::iter::<Listed> {
            listed.register(&declarations);
        }
        declarations
    })
}
