//! The instance of a global for one (device, context): its lazy allocation, its initialisation under
//! an owned event, and its removal.
//!
//! `set` has those operations, `create` the steps of a first use, `table` the entries that warm
//! paths read without a lock, `hazard` what orders copies against exclusive use, and `constant` what
//! keeps a constant's replicas equal.

mod constant;
mod create;
mod hazard;
mod set;
mod table;

pub(crate) use self::constant::{ModuleLifetime, SharedConstant};
pub(crate) use self::hazard::{HazardGuard, HazardTracker};
pub(crate) use self::set::InstanceSet;
pub(crate) use self::table::Instance;
#[cfg(all(test, device_global_loom))]
pub(crate) use self::table::InstanceTable;
