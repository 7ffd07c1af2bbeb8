//! What the registry's lock guards for one global, and the rules by which declarations agree.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::declaration::{HostOptions, Storage, natural_alignment};
use super::element::{ElementType, TypeName};
use super::record::GlobalRecord;
use crate::error::{Result, allocate_zeroed, copy_to_vec, error};
use crate::placement::Placement;

/// A value that is not all zeros. An upload in flight holds a reference.
pub(crate) type InitialValue = Arc<Cow<'static, [u8]>>;

/// A global and its initial value, which is `None` for zeros.
pub(crate) type InitialState = (Arc<GlobalRecord>, Option<InitialValue>);

/// What an image declares of a global.
pub(crate) struct ImageDeclaration<'a> {
    pub name: &'a str,
    pub size: usize,
    pub storage: Storage,
    pub element: ElementType,
    /// The start of the initial value, whose remaining bytes are zeros.
    pub initial: Option<&'a [u8]>,
}

#[derive(Clone, Copy)]
pub(super) struct Registration {
    pub id: u64,
    pub host_address: usize,
    /// See `Declaration::initial_at_first_use`.
    pub initial_address: usize,
}

pub(super) struct RegistryEntry {
    pub record: Arc<GlobalRecord>,
    /// `None` for zeros.
    pub initial: Option<InitialValue>,
    pub registrations: SmallVec<Registration, 1>,
    /// Loaded images that use the global.
    pub image_count: u32,
    /// Contexts that keep the value of a global whose image was dropped.
    pub retain_count: u32,
    /// The last image to register the global, which detects a name that is listed twice.
    pub last_image_number: u32,
    /// The element type that the loaded images agree on.
    image_element: ElementType,
    /// That of the host's first declaration.
    pub type_name: TypeName,
    pub origin: ValueOrigin,
    /// An instance has been created, before any declaration by the host.
    pub is_started_undeclared: bool,
}

/// Where the initial value comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub(crate) enum ValueOrigin {
    /// Nowhere yet, so a use is an error.
    #[default]
    None,
    /// An image allows zeros, unless a value arrives before the first use.
    DefaultZeros,
    /// The same for every image, because a linked file declares the global with no initialiser.
    #[cfg_attr(not(feature = "capi"), allow(dead_code))]
    LinkedZeros,
    Declared,
}

pub(super) fn is_all_zeros(bytes: &[u8]) -> bool {
    bytes.chunks(4096).all(|chunk| chunk == &[0; 4096][..chunk.len()])
}

impl RegistryEntry {
    pub fn new(record: Arc<GlobalRecord>) -> Self {
        Self {
            record,
            initial: None,
            registrations: SmallVec::new(),
            image_count: 0,
            retain_count: 0,
            last_image_number: 0,
            image_element: ElementType::default(),
            type_name: TypeName::of::<[u8]>(),
            origin: ValueOrigin::None,
            is_started_undeclared: false,
        }
    }

    pub fn is_referenced(&self) -> bool {
        !self.registrations.is_empty() || self.image_count > 0 || self.retain_count > 0
    }

    /// Copies the initial value from the oldest registration's address, while it is known as zeros.
    #[inline]
    pub fn read_deferred_value(&mut self) -> Result<()> {
        let address = self.registrations.first().map_or(0, |oldest| oldest.initial_address);
        if address != 0 && self.initial.is_none() {
            // SAFETY: the promise of `initial_at_first_use`.
            let bytes =
                unsafe { std::slice::from_raw_parts(address as *const u8, self.record.size) };
            if !is_all_zeros(bytes) {
                self.initial = Some(Arc::new(copy_to_vec(bytes)?.into()));
            }
        }
        Ok(())
    }

    /// Compares an initial value, given as a prefix, with the one that is already fixed.
    fn check_initial_value(&self, source: &str, prefix: &[u8]) -> Result<()> {
        let existing = self.initial.as_deref().map_or(&[][..], |initial| initial);
        let common_len = existing.len().min(prefix.len());
        let is_equal = existing[..common_len] == prefix[..common_len]
            && is_all_zeros(&existing[common_len..])
            && is_all_zeros(&prefix[common_len..]);
        match self.origin {
            ValueOrigin::Declared if !is_equal => {
                let existing = if existing.is_empty() { "zeros" } else { "an initial value" };
                Err(self.record.mismatch_error(existing, source, "a different initial value"))
            }
            _ if self.is_started_undeclared && !is_equal => Err(error!(
                Mismatch,
                "it has already started as zeros, so it cannot get an initial value"
            )),
            _ => Ok(()),
        }
    }

    /// Returns the element type that `element` and the existing declarations agree on.
    #[inline]
    fn unify_element(&self, source: &str, element: ElementType) -> Result<ElementType> {
        let host = self.record.options.get().map(|options| options.element).unwrap_or_default();
        let images = if self.image_count > 0 { self.image_element } else { ElementType::default() };
        let existing = host.unify(images).unwrap_or(host);
        existing.unify(element).ok_or_else(|| {
            self.record.mismatch_error(&existing.to_string(), source, &element.to_string())
        })
    }

    pub fn check_host_declaration(
        &self,
        (size, storage): (usize, Storage),
        options: HostOptions,
        initial: Option<&[u8]>,
    ) -> Result<()> {
        const SOURCE: &str = "this declaration";
        let first = self.record.options.get();
        if first.is_some_and(|first| !(first.shared && options.shared)) {
            return Err(error!(
                Duplicate,
                "the host has already declared it, and the two are not both shared"
            ));
        }
        self.record.check_layout(SOURCE, size, storage)?;
        self.unify_element(SOURCE, options.element)?;
        match initial {
            Some(initial) => self.check_initial_value(SOURCE, initial)?,
            None if self.is_started_undeclared && self.initial.is_none() && first.is_none() => {
                return Err(error!(Mismatch, "it has already started as zeros"));
            }
            None => {}
        }
        let is_default = options.placement == Placement::Device
            && usize::from(options.alignment) == natural_alignment(size);
        match first {
            Some(&first) if first != (HostOptions { element: first.element, ..options }) => {
                Err(error!(Mismatch, "two shared declarations differ in their options"))
            }
            None if self.is_started_undeclared && !is_default => Err(error!(
                Mismatch,
                "it has already been allocated, so it cannot get an alignment or a placement"
            )),
            _ => Ok(()),
        }
    }

    /// Counts an image as a user, if its declaration agrees with the others.
    #[inline]
    pub fn add_image(&mut self, declaration: &ImageDeclaration<'_>) -> Result<()> {
        const SOURCE: &str = "the image";
        self.record.check_usable()?;
        self.record.check_layout(SOURCE, declaration.size, declaration.storage)?;
        let element = self.unify_element(SOURCE, declaration.element)?;
        if let Some(prefix) = declaration.initial {
            self.read_deferred_value()?;
            self.check_initial_value(SOURCE, prefix)?;
        }
        self.image_element = element;
        self.image_count += 1;
        Ok(())
    }

    /// Returns the whole of an image's initial value, if the global has none yet.
    pub fn extend_initial_value(&self, prefix: &[u8]) -> Result<Option<InitialValue>> {
        if self.origin == ValueOrigin::Declared || prefix.is_empty() {
            return Ok(None);
        }
        let mut bytes = allocate_zeroed(self.record.size)?;
        bytes[..prefix.len()].copy_from_slice(prefix);
        Ok(Some(Arc::new(bytes.into())))
    }
}
