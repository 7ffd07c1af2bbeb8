//! The public methods: one file for each public type.

mod batch;
mod context;
mod copies;
mod event;
mod future;
mod global;
mod host_view;
mod image;
pub(crate) mod launch;
mod peer;
mod pending;
mod queue;
mod read_set;
mod registry;
mod state;
mod statics;
mod value;
mod wait_list;

pub use self::batch::{ReadBatch, WriteBatch};
pub use self::context::TeardownGuard;
#[cfg(feature = "capi")]
pub(crate) use self::event::Dependencies;
pub use self::global::{AnyGlobal, Global};
pub use self::host_view::HostView;
pub use self::image::Prepared;
pub use self::launch::{Kernel, KernelArg, Launch};
pub use self::pending::{Pending, PendingRead};
pub use self::read_set::ReadSet;
pub use self::state::Snapshot;
pub use self::value::{Elements, Value, access};
pub use self::wait_list::WaitList;
