//! What the library keeps for each of the user's queues.

use std::sync::atomic::AtomicBool;

use super::completion::CompletionQueue;
use crate::backend::NativeQueue;
use crate::sync::{Mutex, current_thread_id, next_unique_id, rank};

/// Identifies a native queue. A per-thread handle is another queue on each thread.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct QueueId {
    queue: u64,
    thread: u64,
}

impl QueueId {
    #[inline(always)]
    pub fn is_per_thread(self) -> bool {
        self.thread != 0
    }

    /// Returns the id of a queue that is not registered, from the driver's identity for it.
    #[cfg(feature = "capi")]
    pub(super) fn native(identity: u64) -> Self {
        Self { queue: u64::MAX, thread: identity }
    }

    /// Returns an id that equals no other.
    pub(super) fn unique() -> Self {
        Self { queue: next_unique_id(), thread: 0 }
    }
}

/// The last plain copy on a native queue.
pub(crate) struct LoggedCopy {
    pub queue: QueueId,
    /// The sources of the latest small writes, which the driver may read until the copy has ended.
    pub sources: Vec<u8>,
}

/// A copy holds the lock while it is being enqueued.
pub(crate) type CopyLog = CompletionQueue<LoggedCopy>;

pub(crate) struct QueueState {
    pub native: NativeQueue,
    pub number: u64,
    /// Marks the globals that were copied on this queue. Every 63rd queue has the same bit, which
    /// costs at most a needless wait.
    pub bit: u64,
    pub log: Mutex<CopyLog, rank::CopyLog>,
    pub(super) is_pooled: bool,
    /// A library handle has been bound to it, so the end of its work is recorded when it is dropped.
    pub has_handles: AtomicBool,
    /// Copies without an event have been enqueued since the end of its work was last logged. It
    /// changes under the lock of `log`.
    pub has_unlogged_copies: AtomicBool,
}

impl QueueState {
    #[inline(always)]
    pub fn id(&self) -> QueueId {
        let thread = if self.native.per_thread { current_thread_id() } else { 0 };
        QueueId { queue: self.number, thread }
    }
}
