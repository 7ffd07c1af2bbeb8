//! Registration, look-up, and the operations on one global's instances.

use std::ffi::{c_char, c_void};
use std::sync::LazyLock;

use super::boundary::call;
use super::handles::{dg_context, dg_event, dg_global, dg_queue, dg_registry};
use super::pointers::{
    borrow, check_flags, optional_out, out, owned_bytes, present, read_sized, text,
};
use super::status::dg_status;
use crate::error::error;
use crate::{Declaration, HostAccess, Placement, Registry, Result, limits};

/// Where a value is kept.
pub type dg_placement = u32;
/// The device's own memory.
pub const DG_PLACEMENT_DEVICE: dg_placement = 0;
/// Page-locked host memory that the device reaches over the bus.
pub const DG_PLACEMENT_PINNED_HOST: dg_placement = 1;
/// Memory that migrates between host and device.
pub const DG_PLACEMENT_SHARED: dg_placement = 2;

/// Which copies the host may make. Kernels can always read and write.
pub type dg_access = u32;
/// Copies in both directions.
pub const DG_ACCESS_READ_WRITE: dg_access = 0;
/// Only copies from the global.
pub const DG_ACCESS_READ: dg_access = 1;
/// Only copies to the global.
pub const DG_ACCESS_WRITE: dg_access = 2;
/// No copies.
pub const DG_ACCESS_NONE: dg_access = 3;

/// Other declarations of the name are allowed, if all are shared and equal. They are one global.
pub const DG_DECLARE_SHARED: u32 = 1;
/// The variable lives in its module, which gives its initial value and placement.
pub const DG_DECLARE_IMAGE_SCOPE: u32 = 2;
/// A `DEVICE_CONSTANT`: each module has a replica, every write reaches them all, and it has no address.
pub const DG_DECLARE_CONSTANT: u32 = 4;

/// The host's half of a global.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct dg_declaration {
    /// The name that images know it by.
    pub name: *const c_char,
    /// Its size in bytes.
    pub size: usize,
    /// Optional: `size` bytes of initial value, in place of zeros.
    pub initial: *const c_void,
    /// Optional: a key to find it by. Nothing is read through it.
    pub host_address: *const c_void,
    /// A power of two up to 4096, or 0 for one that suits any type of this size.
    pub alignment: usize,
    /// A `DG_PLACEMENT_` value.
    pub placement: dg_placement,
    /// A `DG_ACCESS_` value.
    pub access: dg_access,
    /// `DG_DECLARE_` flags.
    pub flags: u32,
    /// Its own `sizeof`, or 0 if no later field is set.
    pub struct_size: usize,
}

impl dg_declaration {
    unsafe fn translate(&self, name: &str) -> Result<Declaration> {
        check_flags(self.flags, DG_DECLARE_SHARED | DG_DECLARE_IMAGE_SCOPE | DG_DECLARE_CONSTANT)?;
        limits::check("the size", self.size, limits::MAX_GLOBAL_BYTES)?;
        let placement = match self.placement {
            DG_PLACEMENT_DEVICE => Placement::Device,
            DG_PLACEMENT_PINNED_HOST => Placement::PinnedHost,
            DG_PLACEMENT_SHARED => Placement::Shared,
            other => return Err(error!(InvalidArgument, "the placement {other} is unknown")),
        };
        let access = match self.access {
            DG_ACCESS_READ_WRITE => HostAccess::ReadWrite,
            DG_ACCESS_READ => HostAccess::Read,
            DG_ACCESS_WRITE => HostAccess::Write,
            DG_ACCESS_NONE => HostAccess::None,
            other => return Err(error!(InvalidArgument, "the access {other} is unknown")),
        };
        let mut declaration = Declaration::new(name, self.size)
            .align(self.alignment.max(1))
            .placement(placement)
            .access(access)
            .host_address(self.host_address);
        if !self.initial.is_null() {
            let initial = unsafe { owned_bytes(self.initial, self.size, "initial")? };
            declaration = declaration.initial(initial);
        }
        if self.flags & DG_DECLARE_SHARED != 0 {
            declaration = declaration.shared();
        }
        match self.flags & !DG_DECLARE_SHARED {
            0 => Ok(declaration),
            DG_DECLARE_IMAGE_SCOPE => Ok(declaration.image_scope()),
            DG_DECLARE_CONSTANT => Ok(declaration.constant()),
            _ => Err(error!(InvalidArgument, "a constant cannot be in image scope")),
        }
    }
}

/// The registry that all users of this library in the process share. It needs no release, and can
/// be used from static constructors and destructors.
#[unsafe(no_mangle)]
pub extern "C" fn dg_registry_default() -> *const dg_registry {
    static DEFAULT: LazyLock<dg_registry> =
        LazyLock::new(|| dg_registry(Registry::global().clone()));
    &*DEFAULT
}

/// Makes an empty registry, whose names are apart from every other's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_registry_create(registry: *mut *mut dg_registry) -> dg_status {
    call(|| unsafe { out(registry, "registry")?.give(dg_registry(Registry::new())) })
}

/// Registers the host's half of a global, before or after an image's half, with no driver call.
/// `global` is optional.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_register(
    registry: *const dg_registry,
    declaration: *const dg_declaration,
    global: *mut *mut dg_global,
) -> dg_status {
    call(|| unsafe {
        let registry = &borrow(registry, "registry")?.0;
        let declaration = read_sized!(dg_declaration, declaration)?;
        let name = text(declaration.name, "name")?;
        let declaration = declaration.translate(name).map_err(|error| error.for_global(name))?;
        optional_out(global).give(dg_global(registry.register(declaration)?))
    })
}

/// Undoes the registration that gave the handle or its host address; for a handle found by name,
/// the latest. The last one frees the instances in every context, and is `DG_IN_USE` while a loaded
/// image uses the global. The handle still needs its release.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_unregister(
    registry: *const dg_registry,
    global: *const dg_global,
) -> dg_status {
    call(|| unsafe { borrow(registry, "registry")?.0.unregister(&borrow(global, "global")?.0) })
}

/// Finds a global that the host or a loaded image declares.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_registry_find(
    registry: *const dg_registry,
    name: *const c_char,
    global: *mut *mut dg_global,
) -> dg_status {
    call(|| unsafe {
        let (registry, name) = (&borrow(registry, "registry")?.0, text(name, "name")?);
        out(global, "global")?.give(dg_global(registry.find(name)?))
    })
}

/// Finds a global by the host address that it was registered with.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_registry_find_address(
    registry: *const dg_registry,
    host_address: *const c_void,
    global: *mut *mut dg_global,
) -> dg_status {
    call(|| unsafe {
        let registry = &borrow(registry, "registry")?.0;
        let (global, key) = (out(global, "global")?, present(host_address, "host_address")?);
        global.give(dg_global(registry.find_by_address(key)?))
    })
}

/// Finds a global in the context's registry, or else a variable that exactly one loaded image holds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_context_find(
    context: *const dg_context,
    name: *const c_char,
    global: *mut *mut dg_global,
) -> dg_status {
    call(|| unsafe {
        let (context, name) = (&borrow(context, "context")?.0, text(name, "name")?);
        out(global, "global")?.give(dg_global(context.find(name)?))
    })
}

/// Gives the name as `length` bytes with no NUL after them. They last as long as the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_global_name(
    global: *const dg_global,
    name: *mut *const c_char,
    length: *mut usize,
) -> dg_status {
    call(|| unsafe {
        let text = borrow(global, "global")?.0.name();
        let (name, length) = (out(name, "name")?, out(length, "length")?);
        name.set(text.as_ptr().cast()).and(length.set(text.len()))
    })
}

/// Gives the size in bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_global_size(global: *const dg_global, size: *mut usize) -> dg_status {
    call(|| unsafe { out(size, "size")?.set(borrow(global, "global")?.0.size()) })
}

/// Gives the global's address on the queue's device, making the instance if it is missing. Later
/// work on the queue comes after its initialisation. Once that is over, this takes no lock.
///
/// The address is valid until the global is unregistered, its resources are removed or the context
/// is torn down; an image-scope global's, until its image is unloaded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_global_address(
    queue: *const dg_queue,
    global: *const dg_global,
    address: *mut u64,
) -> dg_status {
    call(|| unsafe {
        let (queue, global) = (&borrow(queue, "queue")?.0, &borrow(global, "global")?.0);
        out(address, "address")?.set(global.address(queue)?)
    })
}

/// Like `dg_global_address`, but an image-scope global is `DG_IMAGE_SCOPE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_global_get_or_allocate(
    queue: *const dg_queue,
    global: *const dg_global,
    address: *mut u64,
) -> dg_status {
    call(|| unsafe {
        let (queue, global) = (&borrow(queue, "queue")?.0, &borrow(global, "global")?.0);
        out(address, "address")?.set(global.get_or_allocate(queue)?)
    })
}

/// Gives the event of the initial copy on the queue's device, or null if the instance has not been
/// made or that copy is complete.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_global_init_event(
    queue: *const dg_queue,
    global: *const dg_global,
    event: *mut *mut dg_event,
) -> dg_status {
    call(|| unsafe {
        let (queue, global) = (&borrow(queue, "queue")?.0, &borrow(global, "global")?.0);
        out(event, "event")?.give_optional(global.init_event(queue)?.map(dg_event))
    })
}

/// Like `dg_context_remove_associated_resources`, for one global.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_global_remove_associated_resources(
    context: *const dg_context,
    global: *const dg_global,
) -> dg_status {
    call(|| unsafe {
        borrow(global, "global")?.0.remove_associated_resources(&borrow(context, "context")?.0)
    })
}

/// `dg_context_find` and `dg_global_address` in one, with no handle made.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_resolve(
    queue: *const dg_queue,
    name: *const c_char,
    address: *mut u64,
) -> dg_status {
    call(|| unsafe {
        let (queue, name) = (&borrow(queue, "queue")?.0, text(name, "name")?);
        out(address, "address")?.set(queue.resolve(name)?)
    })
}

/// `dg_registry_find_address` and `dg_global_address` in one, with no handle made.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_resolve_host_address(
    queue: *const dg_queue,
    host_address: *const c_void,
    address: *mut u64,
) -> dg_status {
    call(|| unsafe {
        let queue = &borrow(queue, "queue")?.0;
        let (address, key) = (out(address, "address")?, present(host_address, "host_address")?);
        address.set(queue.resolve_host_address(key)?)
    })
}
