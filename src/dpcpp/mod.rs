//! The device globals of programs that DPC++ has compiled.
//!
//! DPC++ registers each host object's address under a unique id, and each file's images, whose
//! [`Properties`] have the sizes. [`Globals`] takes both as they are, in either order. [`Programs`]
//! builds a context's images when a kernel or a copy first needs them.

mod binary;
mod built;
mod entry;
mod globals;
mod library;
mod object;
mod programs;
pub(crate) mod properties;
mod spirv;
mod state;
mod text;

pub use self::binary::Binary;
pub use self::built::Builder;
pub use self::globals::Globals;
pub use self::programs::{Programs, ValueType};
pub use self::properties::Properties;
