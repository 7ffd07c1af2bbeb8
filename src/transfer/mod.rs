//! Copies, batches and exclusive use, in bytes.
//!
//! Every copy has one skeleton. The caller has entered the context and begun an encoder; the copy
//! locates its globals, orders itself against exclusive uses, moves the bytes, and records an event.

mod copies;
mod exclusive;
mod locate;
mod order;
mod target;

pub(crate) use self::copies::{
    BatchRead, Write, copy_from_peer, copy_spans_with_memory, copy_to_buffer, copy_with_memory,
    copy_within, read_async, read_batch, read_batch_async, write, write_batch, write_blocking,
    zero,
};
pub(crate) use self::exclusive::ExclusiveUse;
pub(crate) use self::locate::{Located, TransferScope};
pub use self::target::Target;
pub(crate) use self::target::{Direction, Span, TargetKind, VariableHandle};
