//! What a test back end claims of itself.

use crate::backend::{Info, ScatterInfo};

/// The host back end, as it is or imitating another, so that the paths which the library takes for
/// other drivers run with no device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostPlatform {
    /// As it is.
    Plain,
    /// With CUDA's limits, so that copies are staged.
    LikeCuda,
    /// With few optional operations, and queues that claim to be out of order.
    Minimal,
}

impl HostPlatform {
    pub(super) fn override_info(self, info: &mut Info) {
        match self {
            Self::Plain => {}
            Self::LikeCuda => info.host_copies_block = true,
            Self::Minimal => (info.alignment, info.immediate_write_bytes) = (1, 0),
        }
    }

    pub(super) fn get_scatter_info(self) -> Option<ScatterInfo> {
        (self == Self::LikeCuda).then_some(ScatterInfo {
            min_pieces: 3,
            max_inline_bytes: 2048,
            reaches_slots: true,
        })
    }
}
