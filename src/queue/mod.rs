//! Events, queues, and the encoder through which all work is enqueued.

mod completion;
mod encoder;
mod event;
mod known;
mod pool;
mod set;

pub(crate) use self::completion::CompletionQueue;
pub(crate) use self::encoder::{CommandEncoder, OwnedBytes};
pub(crate) use self::event::PooledEvent;
pub(crate) use self::known::{CopyLog, LoggedCopy, QueueId, QueueState};
pub(crate) use self::set::{QueueOwner, QueueSet};
