//! Images: their manifests, their slots, their replicas of constants, and their modules' own variables.

mod adopted;
mod binding;
mod load;
mod loaded;
mod manifest;
mod names;
mod replicas;
mod resolve;
mod set;
mod slots;
mod symbols;

pub(crate) use self::adopted::Ownership;
pub(crate) use self::loaded::{LoadedImage, ModuleVariable};
pub use self::manifest::{Manifest, Source};
pub(crate) use self::set::{ImageSet, Removal};
