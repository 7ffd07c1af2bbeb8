//! Reads CUDA images: PTX, cubin and fatbin.
//!
//! Each reader lists an image's variables, and `header` finds those of `device_global.cuh`.

mod cubin;
mod fatbin;
pub(crate) mod header;
mod ptx;
pub(crate) mod symbol;
mod tokens;
pub(crate) mod variable;

use std::borrow::Cow;

use hashbrown::HashSet;

use self::header::Contents;
pub(crate) use self::ptx::define_extern_slots;
use crate::error::{Result, copy_to_vec, error};
use crate::limits;

/// nvcc's wrapper around a fatbin. It holds a host pointer, which the driver would follow.
const WRAPPER_MAGIC: &[u8] = &0x4662_43B1_u32.to_le_bytes();

fn check_size(image: &[u8]) -> Result<()> {
    limits::check("the size of the image", image.len(), limits::MAX_IMAGE_BYTES)
}

pub(crate) fn read_contents(image: &[u8]) -> Result<Contents<'_>> {
    check_size(image)?;
    if image.starts_with(fatbin::MAGIC) {
        fatbin::read_contents(image)
    } else if image.starts_with(cubin::MAGIC) {
        Contents::collect(|visit| cubin::visit_variables(image, visit))
    } else {
        Contents::collect(|visit| ptx::visit_variables(image, visit))
    }
}

/// Returns the variables that an image's code uses, or `None` if it has no PTX to tell that.
pub(crate) fn list_used_symbols(image: &[u8]) -> Option<HashSet<Box<[u8]>>> {
    let text = match image.starts_with(fatbin::MAGIC) {
        true => fatbin::find_ptx(image)?,
        false => image.into(),
    };
    ptx::list_used_symbols(&text).ok()
}

/// Checks the structure of an image, which the driver does not, and returns the bytes to load.
/// An image of an unknown format is left to the driver.
pub(crate) fn prepare_for_driver(image: &[u8]) -> Result<Cow<'_, [u8]>> {
    check_size(image)?;
    if image.starts_with(fatbin::MAGIC) {
        fatbin::validate(image)?;
    } else if image.starts_with(cubin::MAGIC) {
        cubin::validate(image)?;
    } else if image.starts_with(WRAPPER_MAGIC) {
        return Err(error!(MalformedImage, "the image is a fatbin's wrapper, not the fatbin"));
    } else if let Ok(text) = ptx::extract_text(image) {
        let mut text = define_extern_slots(text)?;
        // The driver refuses other bytes even in a comment.
        if !text.is_ascii() {
            text = copy_to_vec(&text)?.into();
            text.to_mut().iter_mut().filter(|byte| !byte.is_ascii()).for_each(|byte| *byte = b'?');
        }
        return Ok(text);
    }
    Ok(image.into())
}

/// Returns what to add to the driver's errors for a cubin from `-rdc` that has not been linked.
pub(crate) fn get_link_advice(image: &[u8]) -> &'static str {
    match cubin::is_relocatable(image) {
        true => "; the cubin is relocatable, so link it first, as with `nvcc -dlink -cubin`",
        false => "",
    }
}
