//! The host registration and the images of DPC++.

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;

use super::boundary::call;
use super::handles::{dg_context, dg_global, dg_image, dg_registry};
use super::image::{DG_GLOBAL_IMAGE_SCOPE, DG_GLOBAL_SLOT, dg_image_global, dg_manifest};
use super::pointers::{self, borrow, bytes, out, present, text};
use super::status::dg_status;
use crate::dpcpp::properties::Listed;
use crate::dpcpp::{Globals, Properties};

/// Pairs DPC++'s host registrations with its images, in either order, and declares each global when
/// it has both. A global's name is its unique id, and its host address is its object's.
pub struct dg_dpcpp(pub(super) Globals);

/// The device globals of one DPC++ image.
pub struct dg_dpcpp_properties(Properties, OnceLock<Listing>);

/// What a `dg_manifest` points to.
pub(super) struct Listing {
    globals: Vec<dg_image_global>,
    _names: Vec<u8>,
}

/// DPC++'s `_sycl_device_binary_property_struct`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct dg_dpcpp_property {
    /// `Name`.
    pub name: *const c_char,
    /// `ValAddr`.
    pub value: *const c_void,
    /// `Type`, which is 2 for a byte array.
    pub kind: u32,
    /// `ValSize`.
    pub size: u64,
}

/// DPC++'s `_sycl_device_binary_property_set_struct`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct dg_dpcpp_property_set {
    /// `Name`.
    pub name: *const c_char,
    /// `PropertiesBegin`.
    pub begin: *const dg_dpcpp_property,
    /// `PropertiesEnd`.
    pub end: *const dg_dpcpp_property,
}

impl Listing {
    pub fn new(properties: &Properties) -> Self {
        let (mut names, listed) = (Vec::new(), properties.listed());
        let mut push = |name: &str| {
            let offset = names.len();
            names.extend_from_slice(name.as_bytes());
            names.push(0);
            offset
        };
        let offsets: Vec<_> =
            listed.iter().map(|it| (push(&it.id), it.symbol.as_deref().map(&mut push))).collect();
        let describe =
            |(Listed { shape, .. }, (name, symbol)): (&Listed, (usize, Option<usize>))| {
                dg_image_global {
                    name: names[name..].as_ptr().cast(),
                    symbol: names[symbol.unwrap_or(name)..].as_ptr().cast(),
                    size: shape.size,
                    kind: if shape.image_scope { DG_GLOBAL_IMAGE_SCOPE } else { DG_GLOBAL_SLOT },
                }
            };
        Self { globals: listed.iter().zip(offsets).map(describe).collect(), _names: names }
    }

    pub fn to_manifest(&self) -> dg_manifest {
        let (globals, count, code) = (self.globals.as_ptr(), self.globals.len(), std::ptr::null());
        dg_manifest { globals, count, code, code_size: 0, flags: 0, struct_size: 0 }
    }
}

/// Starts with no globals.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_dpcpp_create(
    registry: *const dg_registry,
    dpcpp: *mut *mut dg_dpcpp,
) -> dg_status {
    call(|| unsafe {
        out(dpcpp, "dpcpp")?.give(dg_dpcpp(Globals::new(&borrow(registry, "registry")?.0)))
    })
}

/// Releases a handle. Its globals stay registered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_dpcpp_release(dpcpp: *mut dg_dpcpp) {
    unsafe { pointers::release(dpcpp) }
}

/// Takes the arguments of DPC++'s `device_global_map::add`. The object must stay valid until it is
/// removed, or `dpcpp` and its `dg_dpcpp_programs` are released. Adds of one object are counted.
/// Its initial value is read at its first use, after dynamic initialisers.
///
/// `alignment` is that of the value's type, or 0. It is needed only if neither the two halves nor
/// the driver can tell where the initial value starts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_dpcpp_add(
    dpcpp: *const dg_dpcpp,
    object: *const c_void,
    id: *const c_char,
    alignment: usize,
) -> dg_status {
    call(|| unsafe {
        borrow(dpcpp, "dpcpp")?.0.add(
            object,
            text(id, "id")?,
            (alignment != 0).then_some(alignment),
        )
    })
}

/// Finds an object's global, for a runtime that loads its images itself. If that is not declared
/// yet, the message tells what it waits for. `dg_dpcpp_programs_find` waits for nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_dpcpp_find(
    dpcpp: *const dg_dpcpp,
    object: *const c_void,
    global: *mut *mut dg_global,
) -> dg_status {
    call(|| unsafe {
        let (dpcpp, object) = (&borrow(dpcpp, "dpcpp")?.0, present(object, "object")?);
        out(global, "global")?.give(dg_global(dpcpp.find(object)?))
    })
}

/// Undoes one `dg_dpcpp_add`, before the object's library is unloaded. The last is `DG_IN_USE` while
/// a loaded image uses the global and no other object declares it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_dpcpp_remove(
    dpcpp: *const dg_dpcpp,
    object: *const c_void,
) -> dg_status {
    call(|| unsafe { borrow(dpcpp, "dpcpp")?.0.remove(present(object, "object")?) })
}

/// Reads an image's properties from its `PropertySetsBegin` and `PropertySetsEnd`, and keeps no
/// pointer to them. A malformed property of a global is `DG_MALFORMED_IMAGE`, with its name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_dpcpp_properties_read(
    begin: *const dg_dpcpp_property_set,
    end: *const dg_dpcpp_property_set,
    properties: *mut *mut dg_dpcpp_properties,
) -> dg_status {
    call(|| unsafe {
        let properties = out(properties, "properties")?;
        properties.give(dg_dpcpp_properties(
            Properties::from_raw(begin.cast(), end.cast())?,
            OnceLock::new(),
        ))
    })
}

/// Like `dg_dpcpp_properties_read`, from the text of a `.prop` file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_dpcpp_properties_parse(
    text: *const c_char,
    size: usize,
    properties: *mut *mut dg_dpcpp_properties,
) -> dg_status {
    call(|| unsafe {
        let (properties, text) =
            (out(properties, "properties")?, bytes(text.cast(), size, "text")?);
        properties.give(dg_dpcpp_properties(Properties::parse(text)?, OnceLock::new()))
    })
}

/// Releases a handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_dpcpp_properties_release(properties: *mut dg_dpcpp_properties) {
    unsafe { pointers::release(properties) }
}

/// Gives the manifest to adopt the image with. What it points to lasts as long as `properties`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_dpcpp_properties_manifest(
    properties: *const dg_dpcpp_properties,
    manifest: *mut dg_manifest,
) -> dg_status {
    call(|| unsafe {
        let dg_dpcpp_properties(properties, listing) = borrow(properties, "properties")?;
        out(manifest, "manifest")?
            .set(listing.get_or_init(|| Listing::new(properties)).to_manifest())
    })
}

/// Takes an image's properties, with no driver call. Loading does this too; call it sooner to copy
/// to globals before their image is loaded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_dpcpp_add_image(
    dpcpp: *const dg_dpcpp,
    properties: *const dg_dpcpp_properties,
) -> dg_status {
    call(|| unsafe { borrow(dpcpp, "dpcpp")?.0.add_image(&borrow(properties, "properties")?.0) })
}

/// Loads an image's code, such as SPIR-V, PTX or a fatbin, and declares its globals.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_dpcpp_load(
    dpcpp: *const dg_dpcpp,
    context: *const dg_context,
    code: *const c_void,
    size: usize,
    properties: *const dg_dpcpp_properties,
    image: *mut *mut dg_image,
) -> dg_status {
    call(|| unsafe {
        let (dpcpp, context) = (&borrow(dpcpp, "dpcpp")?.0, &borrow(context, "context")?.0);
        let (code, properties) = (bytes(code, size, "code")?, &borrow(properties, "properties")?.0);
        out(image, "image")?.give(dg_image(dpcpp.load(context, code, properties)?))
    })
}

/// Declares the globals of an image that was adopted with the manifest of `properties`. Where the
/// two halves leave an initial value's offset open, it follows from the size of the global's
/// symbol; it is `DG_UNDECLARED` if the driver does not report that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_dpcpp_add_loaded_image(
    dpcpp: *const dg_dpcpp,
    image: *const dg_image,
    properties: *const dg_dpcpp_properties,
) -> dg_status {
    call(|| unsafe {
        let (image, properties) =
            (&borrow(image, "image")?.0, &borrow(properties, "properties")?.0);
        borrow(dpcpp, "dpcpp")?.0.add_loaded_image(image, properties)
    })
}
