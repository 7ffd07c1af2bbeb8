//! The composition root: a context's state, its attachment and teardown, and the user's handles.

mod attachments;
mod bound;
mod builder;
mod handle_cache;
mod handles;
mod lifecycle;
mod reclaim;
mod report;
mod services;
mod state;
mod teardown;

#[cfg(feature = "nvrtc")]
pub(crate) use self::bound::keep_bound_image;
pub(crate) use self::bound::{list_bound_images, release_unused_images};
pub use self::builder::ContextBuilder;
pub(crate) use self::handle_cache::find_or_create_cache;
pub use self::handle_cache::{HandleCache, HandleKind, Lease};
pub(crate) use self::handles::NonBlockingContext;
pub use self::handles::{Context, Event, Image, Queue};
pub use self::lifecycle::HookId;
pub(crate) use self::lifecycle::Phase;
pub(crate) use self::reclaim::{
    Trigger, check_may_wait, reclaim, remove_instances, wait_for_destroyed_graphs,
};
pub use self::report::{InstanceReport, Report};
pub(crate) use self::report::{create_report, list_reports};
pub(crate) use self::state::ContextState;
pub(crate) use self::teardown::{close_context, forget_context};
