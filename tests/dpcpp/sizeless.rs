//! A driver that finds every symbol but does not report its size.

use std::ffi::CStr;

use device_global::backend::*;
use device_global::dpcpp::Globals;
use device_global::{ContextBuilder, Error, ErrorKind, Placement, Registry, Result};

use super::{address, assert_error, listing, wide_object};

struct Sizeless;

/// Declaring a global needs none of these.
macro_rules! refused {
    ($($name:ident($($type:ty),*) -> $output:ty;)*) => {$(
        unsafe fn $name(&self, $(_: $type),*) -> Result<$output> {
            Err(Error::new(ErrorKind::Unsupported, stringify!($name)))
        }
    )*};
}

unsafe impl Backend for Sizeless {
    fn info(&self) -> Info {
        Info::new("sizeless", 1, 1)
    }

    fn allocate(&self, _: usize, _: usize, _: Placement) -> Result<u64> {
        Err(Error::new(ErrorKind::OutOfMemory, "allocate"))
    }

    unsafe fn symbol(&self, _: RawModule, _: usize, _: &CStr) -> Result<Option<Symbol>> {
        Ok(Some(Symbol { address: 4096, size: None }))
    }

    refused! {
        free(usize, u64, Placement) -> ();
        copy(Submission<'_>, &Transfer) -> ();
        record(RawQueue, &mut RawEvent) -> ();
        wait(RawQueue, RawEvent) -> ();
        is_complete(RawEvent) -> bool;
        block_on(RawEvent) -> ();
        destroy_event(RawEvent) -> ();
    }
}

#[test]
fn an_open_offset_is_an_error_until_the_alignment_is_stated() -> Result<()> {
    let (registry, object, properties) = (Registry::new(), wide_object(), listing("wide", 64)?);
    let (globals, context) =
        (Globals::new(&registry), ContextBuilder::new(Sizeless).registry(&registry).attach()?);
    unsafe { globals.add(address(&*object), "wide", None)? };
    let image = unsafe { context.adopt(RawModule(1), &properties.manifest())? };
    let added = globals.add_loaded_image(&image, &properties);
    assert_error(added, ErrorKind::Undeclared, &["wide", "state its alignment"]);

    unsafe { globals.add(address(&*object), "wide", Some(64))? };
    globals.add_loaded_image(&image, &properties)?;
    assert_eq!(globals.find(address(&*object))?.size(), 64);
    Ok(())
}
