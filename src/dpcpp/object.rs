//! The host's half: a `device_global` object, and where its initial value lies.
//!
//! The object is a pointer and then the value, at an offset of 8 or the value's alignment if that
//! is more. Neither half states the alignment, so the offset is taken only when one is possible.

use super::properties::Shape;
use crate::error::error;
use crate::{Error, Result, limits};

const POINTER_BYTES: usize = 8;

/// The address of an object that the caller of `Globals::add` keeps valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Object(pub usize);

/// What is known of an object's layout beyond its two halves.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Hints {
    /// The value's alignment, as the caller stated it.
    pub alignment: Option<usize>,
    /// The size of the whole object, as a driver reports its symbol.
    pub object_size: Option<usize>,
}

pub(super) fn unknown_offset_error() -> Error {
    error!(
        Undeclared,
        "its size and address do not tell where its initial value starts; state its alignment, \
         or load its image on a driver that reports the size of a symbol"
    )
}

impl Object {
    /// Returns where the initial value starts, or `None` while more than one offset is possible.
    /// A value that is still zeros, before its dynamic initialiser, only leaves more of them open.
    ///
    /// # Safety
    /// The object is a `device_global` of this shape, and a stated alignment is true.
    pub unsafe fn find_value_offset(self, shape: Shape, hints: Hints) -> Result<Option<usize>> {
        if shape.image_scope {
            return Ok(Some(0));
        }
        // SAFETY: the caller's promise. No offset is less than a pointer.
        self.select_offset(unsafe { self.bytes(POINTER_BYTES, shape.size) }, hints)
    }

    /// # Safety
    /// The bytes lie inside the object, and its initialiser does not run while they are borrowed.
    pub unsafe fn bytes<'a>(self, offset: usize, len: usize) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts((self.0 + offset) as *const u8, len) }
    }

    /// `tail` is as long as the value and follows the pointer: padding, if any, and then the value.
    fn select_offset(self, tail: &[u8], hints: Hints) -> Result<Option<usize>> {
        // An alignment divides the size and the address, and a static's padding is zeros.
        let dividing = (1 << (tail.len() | self.0).trailing_zeros()).max(POINTER_BYTES);
        let zeros = tail.iter().take(dividing).take_while(|&&byte| byte == 0).count();
        let most = dividing.min(1 << (POINTER_BYTES + zeros).ilog2());

        let stated = hints.alignment.map(|alignment| alignment.max(POINTER_BYTES));
        let reported = hints.object_size.map(|size| size.saturating_sub(tail.len()));
        let offset = match (stated, reported) {
            (Some(offset), _) => offset,
            _ if most == POINTER_BYTES => most,
            (_, Some(offset)) => offset,
            _ => return Ok(None),
        };
        if !(offset.is_power_of_two() && (POINTER_BYTES..=most).contains(&offset)) {
            let source = if stated.is_some() { "stated alignment" } else { "symbol's size" };
            return Err(error!(
                Mismatch,
                "the {source} puts its initial value at byte {offset}, \
                 which its size, its address or its bytes rule out"
            ));
        }
        limits::check("the alignment", offset, limits::MAX_ALIGNMENT).map(|()| Some(offset))
    }
}
