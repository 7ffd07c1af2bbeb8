//! The part of a global's type that the host and images can compare.

use std::fmt;

/// Returns the name of the host's type. `Pod` has no other way to ask what a type is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TypeName(pub fn() -> &'static str);

impl TypeName {
    pub const fn of<T: ?Sized>() -> Self {
        Self(std::any::type_name::<T>)
    }
}

/// A scalar, or the innermost element of an array. Signedness is not kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ElementType {
    /// In bytes; 0 for a type that matches any other.
    width: u8,
    is_float: bool,
}

impl ElementType {
    /// Decodes the element's code in a descriptor of `device_global.cuh`.
    pub fn from_code(code: u8) -> Self {
        Self { width: code % 16, is_float: code & 16 != 0 }
    }

    /// Bytes and structs match any type.
    pub fn from_type_name(name: TypeName) -> Self {
        let name = name.0().trim_start_matches('[');
        Self::from_code(match name.split([';', ']']).next().unwrap_or_default() {
            "u16" | "i16" => 2,
            "u32" | "i32" => 4,
            "u64" | "i64" | "usize" | "isize" => 8,
            "f32" => 16 + 4,
            "f64" => 16 + 8,
            _ => 0,
        })
    }

    /// Returns the more specific of two types, or `None` if they conflict.
    #[inline]
    pub fn unify(self, other: Self) -> Option<Self> {
        match (self.width, other.width) {
            (0, _) => Some(other),
            (_, 0) => Some(self),
            _ => (self == other).then_some(self),
        }
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-bit {}", 8 * self.width, if self.is_float { "floats" } else { "integers" })
    }
}
