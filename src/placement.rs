//! The kinds of memory.

/// Where a global's value is kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Placement {
    /// The device's own memory.
    #[default]
    Device,
    /// Page-locked host memory that the device reaches over the bus.
    PinnedHost,
    /// Memory that migrates between host and device: CUDA's managed memory.
    Shared,
}
