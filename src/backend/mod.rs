//! The traits between the library and a driver.
//!
//! Validation, ordering and bookkeeping happen above them. A back end only translates.

pub(crate) mod driver;
mod health;
mod interface;
mod types;

pub(crate) use self::interface::offer_groups;
pub use self::interface::{
    Backend, Broadcast, ContextSync, Graphs, Kernels, Modules, PeerCopies, Queues, ReusableEvents,
    Scatter, Zeroing,
};
pub use self::types::*;
