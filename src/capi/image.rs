//! Images and their manifests.

use std::ffi::{c_char, c_void};

use super::boundary::call;
use super::handles::{dg_context, dg_global, dg_image};
use super::pointers::{Opaque, array, borrow, bytes, check_flags, out, present, read_sized, text};
use super::status::dg_status;
use crate::backend::RawModule;
use crate::error::error;
use crate::{Manifest, Result, limits};

/// How a module holds a global.
pub type dg_image_global_kind = u32;
/// The library writes the value's address to the first 8 bytes of the symbol.
pub const DG_GLOBAL_SLOT: dg_image_global_kind = 0;
/// The symbol is the value.
pub const DG_GLOBAL_IMAGE_SCOPE: dg_image_global_kind = 1;
/// A `DEVICE_GLOBAL` or `DEVICE_CONSTANT` of device_global.cuh. Its symbol and size follow from its
/// name and its module.
pub const DG_GLOBAL_CUH: dg_image_global_kind = 2;
/// The symbol is a replica of a constant.
pub const DG_GLOBAL_CONSTANT: dg_image_global_kind = 3;

/// Globals that the host has not declared by their first use start as zeros, where they would be
/// `DG_UNDECLARED`.
pub const DG_MANIFEST_ALLOW_UNDECLARED: u32 = 1;

/// An image's half of a global.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct dg_image_global {
    /// The name that the host registers.
    pub name: *const c_char,
    /// Optional: the module's symbol, if that is not the name.
    pub symbol: *const c_char,
    /// The size of the value in bytes.
    pub size: usize,
    /// A `DG_GLOBAL_` value.
    pub kind: dg_image_global_kind,
}

/// The globals that an image uses.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct dg_manifest {
    /// The globals that are listed.
    pub globals: *const dg_image_global,
    /// Their number.
    pub count: usize,
    /// Optional: PTX, a cubin or a fatbin, whose `DEVICE_GLOBAL`s are found and need no listing.
    pub code: *const c_void,
    /// The length of `code` in bytes.
    pub code_size: usize,
    /// `DG_MANIFEST_` flags.
    pub flags: u32,
    /// Its own `sizeof`, or 0 if no later field is set.
    pub struct_size: usize,
}

unsafe fn code_bytes<'a>(code: *const c_void, size: usize) -> Result<&'a [u8]> {
    limits::check("the size of the image", size, limits::MAX_IMAGE_BYTES)?;
    unsafe { bytes(code, size, "code") }
}

impl dg_manifest {
    pub(super) unsafe fn translate<'a>(&self) -> Result<Manifest<'a>> {
        check_flags(self.flags, DG_MANIFEST_ALLOW_UNDECLARED)?;
        limits::check("the number of globals", self.count, limits::MAX_GLOBALS)?;
        let globals = unsafe { array(self.globals, self.count, "globals")? };
        let by_name = globals.iter().filter(|global| global.kind == DG_GLOBAL_CUH);
        let names: Vec<_> =
            by_name.map(|global| unsafe { text(global.name, "name") }).collect::<Result<_>>()?;
        let mut manifest = match unsafe { code_bytes(self.code, self.code_size)? } {
            [] => Manifest::names(names),
            code if names.is_empty() => Manifest::discover(code)?,
            _ => return Err(error!(InvalidArgument, "give `code` or DG_GLOBAL_CUH, not both")),
        };
        for global in globals {
            let name = unsafe { text(global.name, "name")? };
            let symbol = match global.symbol.is_null() {
                true => name,
                false => unsafe { text(global.symbol, "symbol")? },
            };
            manifest = match global.kind {
                DG_GLOBAL_SLOT => manifest.slot(name, symbol, global.size),
                DG_GLOBAL_IMAGE_SCOPE => manifest.image_scope(name, symbol, global.size),
                DG_GLOBAL_CONSTANT => manifest.constant(name, symbol, global.size),
                DG_GLOBAL_CUH => manifest,
                other => {
                    let unknown = error!(InvalidArgument, "the kind {other} is unknown");
                    return Err(unknown.for_global(name));
                }
            };
        }
        let allowed = self.flags & DG_MANIFEST_ALLOW_UNDECLARED != 0;
        Ok(if allowed { manifest.allow_undeclared() } else { manifest })
    }
}

/// Loads code and checks its globals against the host's. No value is reset. It may wait for work on
/// the device. Without the optional `manifest`, the code is PTX, a cubin or a fatbin, and is searched.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_image_load(
    context: *const dg_context,
    code: *const c_void,
    size: usize,
    manifest: *const dg_manifest,
    image: *mut *mut dg_image,
) -> dg_status {
    call(|| unsafe {
        let (context, image) = (&borrow(context, "context")?.0, out(image, "image")?);
        let code = code_bytes(code, size)?;
        image.give(dg_image(match manifest.is_null() {
            false => context.load_with(code, &read_sized!(dg_manifest, manifest)?.translate()?)?,
            true => context.load(code)?,
        }))
    })
}

/// Takes in a module of this context that the caller has loaded and still owns. It must stay loaded
/// until `dg_image_unload` or teardown has succeeded, and must not be adopted twice at one time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_image_adopt(
    context: *const dg_context,
    native: *mut c_void,
    manifest: *const dg_manifest,
    image: *mut *mut dg_image,
) -> dg_status {
    call(|| unsafe {
        let (context, image) = (&borrow(context, "context")?.0, out(image, "image")?);
        let manifest = read_sized!(dg_manifest, manifest)?.translate()?;
        let native = present(native, "native")?;
        image.give(dg_image(context.adopt(RawModule(Opaque::new(native).0), &manifest)?))
    })
}

/// Finds a variable that lives in this image, whatever other images hold.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_image_variable(
    image: *const dg_image,
    name: *const c_char,
    global: *mut *mut dg_global,
) -> dg_status {
    call(|| unsafe {
        let (image, name) = (&borrow(image, "image")?.0, text(name, "name")?);
        out(global, "global")?.give(dg_global(image.variable(name)?))
    })
}

/// Gives the native module, valid until the image is unloaded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_image_native(
    image: *const dg_image,
    native: *mut *mut c_void,
) -> dg_status {
    call(|| unsafe {
        out(native, "native")?.set(Opaque(borrow(image, "image")?.0.raw()?.0).pointer())
    })
}

/// Unloads the image, when work in flight has ended. Globals that the host or another image
/// declares keep their values. The handle still needs its release.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_image_unload(image: *const dg_image) -> dg_status {
    call(|| unsafe { borrow(image, "image")?.0.unload() })
}
