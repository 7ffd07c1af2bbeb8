//! The host's declaration of a global.

use std::borrow::Cow;

use super::element::{ElementType, TypeName};
use crate::error::{Result, copy_to_vec, error};
use crate::limits;
use crate::placement::Placement;

/// Which copies the host may make. Kernels can always read and write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HostAccess {
    /// Copies in both directions.
    #[default]
    ReadWrite,
    /// Only copies from the global.
    Read,
    /// Only copies to the global.
    Write,
    /// No copies.
    None,
}

/// Where kernels find a global's value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Storage {
    /// In its instance, through a slot.
    Instance,
    /// In the module, whose own it is.
    Module,
    /// In the module, as a replica of the one value.
    Constant,
}

/// The host's declaration of a global, for [`Registry::register`](crate::Registry::register).
///
/// ```
/// use device_global::{Declaration, Placement, Registry};
///
/// let table = Declaration::new("TABLE", 4).initial([1, 2, 3, 4]).placement(Placement::PinnedHost);
/// assert_eq!(Registry::new().register(table)?.size(), 4);
/// # Ok::<(), device_global::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Declaration {
    pub(super) name: Box<str>,
    pub(super) size: usize,
    pub(super) host_address: usize,
    pub(super) storage: Storage,
    /// An error if the bytes could not be copied.
    pub(super) initial: Option<Result<Cow<'static, [u8]>>>,
    /// Where to read the initial value at the first use, or 0.
    pub(super) initial_address: usize,
    pub(super) type_name: TypeName,
    pub(super) alignment: usize,
    pub(super) placement: Placement,
    pub(super) access: HostAccess,
    pub(super) shared: bool,
}

/// The checked options of a [`Declaration`].
#[derive(Clone, Copy, PartialEq)]
pub(super) struct HostOptions {
    pub alignment: u16,
    pub placement: Placement,
    pub access: HostAccess,
    pub shared: bool,
    pub element: ElementType,
}

/// Returns an alignment that suits any type of this size. A large value also gets the one at which
/// a GPU copies fastest.
pub(super) fn natural_alignment(size: usize) -> usize {
    let min_alignment = if size > 64 << 10 { 256 } else { 1 };
    size.max(1).isolate_lowest_one().clamp(min_alignment, limits::MAX_ALIGNMENT)
}

impl Declaration {
    /// A global of `size` bytes that starts as zeros, in device memory.
    pub fn new(name: &str, size: usize) -> Self {
        Self {
            name: name.into(),
            size,
            host_address: 0,
            storage: Storage::Instance,
            initial: None,
            initial_address: 0,
            type_name: TypeName::of::<[u8]>(),
            alignment: 1,
            placement: Placement::Device,
            access: HostAccess::ReadWrite,
            shared: false,
        }
    }

    /// Sets the initial value, which must be as long as the global. The library copies the bytes.
    pub fn initial(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.initial = Some(copy_to_vec(bytes.as_ref()).map(Into::into));
        self
    }

    /// Has the initial value read from `address` when an instance is created, and not compared with
    /// other declarations'.
    ///
    /// # Safety
    /// The bytes are valid until the registration is undone, or `detach_initial_value` is called.
    pub(crate) unsafe fn initial_at_first_use(mut self, address: usize) -> Self {
        self.initial_address = address;
        self
    }

    /// Lets images be checked against the element type of `T`, and be generated with `T`.
    pub(crate) fn typed<T: ?Sized>(mut self) -> Self {
        self.type_name = TypeName::of::<T>();
        self
    }

    /// Raises the alignment to a power of two up to 4096.
    ///
    /// A global is always aligned to the largest such power that divides its size, which is enough
    /// for any type of that size.
    pub fn align(mut self, alignment: usize) -> Self {
        self.alignment = alignment;
        self
    }

    /// Chooses the kind of memory.
    pub fn placement(mut self, placement: Placement) -> Self {
        self.placement = placement;
        self
    }

    /// Restricts the host's copies.
    pub fn access(mut self, access: HostAccess) -> Self {
        self.access = access;
        self
    }

    /// Lets [`Registry::find_by_address`](crate::Registry::find_by_address) find the global by the
    /// address of a host object. The address is only a key: nothing is read through it.
    pub fn host_address<T: ?Sized>(mut self, address: *const T) -> Self {
        self.host_address = address.addr();
        self
    }

    /// Allows other declarations of the name, if all are shared and equal. They are one global.
    pub fn shared(mut self) -> Self {
        self.shared = true;
        self
    }

    /// Declares a variable that lives in its module, such as a plain `__device__` or
    /// `__constant__` one. The module gives its initial value, alignment and placement.
    pub fn image_scope(mut self) -> Self {
        self.storage = Storage::Module;
        self
    }

    /// Declares a `DEVICE_CONSTANT`, in place of any other kind: kernels read a replica in their
    /// module's constant memory, and each write reaches them all. It has no address.
    pub fn constant(mut self) -> Self {
        self.storage = Storage::Constant;
        self
    }

    pub(super) fn validate(&self) -> Result<HostOptions> {
        limits::check("the size", self.size, limits::MAX_GLOBAL_BYTES)?;
        if !self.alignment.is_power_of_two() {
            return Err(error!(
                InvalidArgument,
                "the alignment {} is not a power of two", self.alignment
            ));
        }
        limits::check("the alignment", self.alignment, limits::MAX_ALIGNMENT)?;
        if let Some(Ok(initial)) = &self.initial
            && initial.len() != self.size
        {
            let (given, size) = (initial.len(), self.size);
            return Err(error!(
                Mismatch,
                "its initial value has {given} bytes, but its size is {size}"
            ));
        }
        if self.storage == Storage::Constant && self.placement != Placement::Device {
            return Err(error!(InvalidArgument, "a constant is always in device memory"));
        }
        if self.storage == Storage::Module
            && (self.initial.is_some() || self.placement != Placement::Device)
        {
            return Err(error!(
                InvalidArgument,
                "an image-scope global gets its initial value and placement from its module"
            ));
        }
        let Self { placement, access, shared, .. } = *self;
        let element = ElementType::from_type_name(self.type_name);
        let alignment = self.alignment.max(natural_alignment(self.size)) as u16;
        Ok(HostOptions { alignment, placement, access, shared, element })
    }
}
