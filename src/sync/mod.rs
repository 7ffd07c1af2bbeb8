//! Every synchronisation primitive that the protocols use, so that a model checker can swap them.

#[cfg(any(device_global_shuttle, device_global_loom))]
mod checked;
pub(crate) mod fork;
#[cfg(device_global_loom)]
mod loom_atomics;
#[cfg(not(any(device_global_shuttle, device_global_loom)))]
mod native;
pub(crate) mod rank;
mod thread;
mod tracker;

pub(crate) use std::sync::atomic::Ordering;

#[cfg(any(device_global_shuttle, device_global_loom))]
pub(crate) use self::checked::*;
#[cfg(not(any(device_global_shuttle, device_global_loom)))]
pub(crate) use self::native::*;
pub(crate) use self::thread::{count_cores, current_thread_id, next_unique_id, sleep_briefly};
pub(crate) use self::tracker::{CallGuard, CallTracker, NoDrainGuard};
