//! A context's memory: blocks for instances, temporary buffers, and deferred release.

mod buffer;
mod device;
mod heap;
mod pool;
mod retire;
mod staging;

pub(crate) use self::buffer::{DeviceSlice, KeepAlive, TemporaryBuffer};
pub(crate) use self::device::{MAX_SHARED_BYTES, RetainedRanges, Retainer};
pub(crate) use self::pool::MemoryPool;
pub(crate) use self::retire::{AllocatedRange, NativeModule};
pub(crate) use self::staging::{CHUNK_BYTES, MAX_CHUNKS};
