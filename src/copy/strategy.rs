//! Chooses the routes of a copy. Each function is pure, and returns routes to try in order.

use crate::backend::Info;
use crate::memory::CHUNK_BYTES;

/// Up to this size, copying a write's source costs less than asking whether its queue is idle, and
/// CUDA does not block the write behind its queue.
pub(crate) const SMALL_WRITE_BYTES: usize = 64 << 10;
/// A smaller copy gains nothing from overlapping its chunks.
const MIN_PIPELINE_BYTES: usize = 2 * CHUNK_BYTES;
/// A larger read of one range gains nothing from arriving in a buffer and being copied again.
pub(super) const MAX_BUFFERED_READ_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub(super) enum CopyStrategy {
    /// The driver copies ordinary host memory asynchronously.
    Direct { immediate_write_bytes: usize },
    /// Such copies block behind their queue, as on CUDA, so they pass through other memory.
    Staged { min_pipeline_bytes: usize },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum WriteRoute {
    /// The driver consumes the source during the call.
    Immediate,
    /// From a copy in the queue's buffer for small sources.
    Snapshot,
    /// From the owned source, or from a copy of a borrowed one.
    Retained,
    /// From a copy in pinned memory, if there is room.
    Pinned,
    /// From the source, blocking, if the queue is idle.
    BlockingIfIdle,
    /// To scratch memory on an auxiliary queue, if there is room, and on from there in order.
    Auxiliary,
    /// From the source, blocking behind the queue's work.
    Blocking,
}

#[derive(Clone, Copy, Default)]
pub(super) struct WriteShape {
    pub len: usize,
    pub is_owned: bool,
    /// The target is in pinned host memory.
    pub is_to_host: bool,
    pub is_capturing: bool,
    /// None of the user's work is on the queue.
    pub is_auxiliary: bool,
}

/// Where the bytes of a read arrive. With none left, a read blocks and goes to its destination.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ReadRoute {
    Heap,
    Pinned,
    Scratch,
}

impl CopyStrategy {
    pub fn new(info: &Info) -> Self {
        match info.host_copies_block {
            true => {
                Self::Staged { min_pipeline_bytes: info.staged_copy_bytes.max(MIN_PIPELINE_BYTES) }
            }
            false => Self::Direct { immediate_write_bytes: info.immediate_write_bytes },
        }
    }

    #[inline(always)]
    pub fn is_staged(self) -> bool {
        matches!(self, Self::Staged { .. })
    }

    /// The last route always applies.
    #[inline(always)]
    pub fn select_write_routes(self, shape: WriteShape) -> &'static [WriteRoute] {
        use WriteRoute::*;
        let WriteShape { len, is_owned, .. } = shape;
        match self {
            // A captured copy reads its source at every replay.
            _ if shape.is_capturing => &[Retained],
            Self::Direct { immediate_write_bytes } if len <= immediate_write_bytes => &[Immediate],
            // CUDA blocks a copy within host memory, however small.
            Self::Staged { .. } if len <= SMALL_WRITE_BYTES && shape.is_to_host => {
                &[Auxiliary, Snapshot]
            }
            _ if len <= SMALL_WRITE_BYTES && !is_owned => &[Snapshot],
            _ if len <= SMALL_WRITE_BYTES => &[Retained],
            Self::Direct { .. } if is_owned => &[Retained],
            Self::Direct { .. } if shape.is_auxiliary => &[Blocking],
            Self::Direct { .. } => &[BlockingIfIdle, Retained],
            Self::Staged { .. } if shape.is_auxiliary && is_owned && len <= MIN_PIPELINE_BYTES => {
                &[Retained]
            }
            Self::Staged { .. } => {
                match (len <= CHUNK_BYTES && !shape.is_to_host, shape.is_auxiliary) {
                    (true, true) => &[Pinned, Blocking],
                    (false, true) => &[Blocking],
                    (true, false) => &[Pinned, BlockingIfIdle, Auxiliary, Blocking],
                    (false, false) => &[BlockingIfIdle, Auxiliary, Blocking],
                }
            }
        }
    }

    /// For a blocking read of `range_count` ranges with `len` bytes in all.
    pub fn select_read_routes(self, len: usize, range_count: usize) -> &'static [ReadRoute] {
        match self {
            _ if len == 0 || len > CHUNK_BYTES => &[],
            Self::Staged { .. } => &[ReadRoute::Pinned],
            Self::Direct { .. } if len <= MAX_BUFFERED_READ_BYTES || range_count > 1 => {
                &[ReadRoute::Heap]
            }
            Self::Direct { .. } => &[],
        }
    }

    /// For a read that does not block. With no route left, it goes to its owned destination.
    pub fn select_async_read_routes(self, len: usize) -> &'static [ReadRoute] {
        match self {
            Self::Staged { .. } if len > CHUNK_BYTES => &[ReadRoute::Scratch],
            Self::Staged { .. } if len > 0 => &[ReadRoute::Pinned, ReadRoute::Scratch],
            _ => &[],
        }
    }

    /// Whether a blocking copy is faster through a ring of pinned chunks.
    pub fn uses_pipeline(self, len: usize, is_on_host: bool) -> bool {
        matches!(self, Self::Staged { min_pipeline_bytes } if len >= min_pipeline_bytes && !is_on_host)
    }
}

#[cfg(test)]
mod tests {
    use super::WriteRoute::*;
    use super::*;

    #[test]
    fn last_write_route_always_applies_and_only_staged_writes_may_block_a_busy_queue() {
        let strategies = [
            CopyStrategy::Direct { immediate_write_bytes: 32 },
            CopyStrategy::Staged { min_pipeline_bytes: 2 << 20 },
        ];
        for (strategy, len) in strategies
            .into_iter()
            .flat_map(|strategy| (0..24).map(move |shift| (strategy, 1 << shift)))
        {
            for flags in 0..16 {
                let [is_owned, is_to_host, is_capturing, is_auxiliary] =
                    [1, 2, 4, 8].map(|bit| flags & bit != 0);
                let routes = strategy.select_write_routes(WriteShape {
                    len,
                    is_owned,
                    is_to_host,
                    is_capturing,
                    is_auxiliary,
                });
                assert!([Immediate, Snapshot, Retained, Blocking].contains(routes.last().unwrap()));
                assert!(!is_capturing || routes == [Retained]);
                assert_eq!(
                    routes.contains(&Immediate),
                    !strategy.is_staged() && len <= 32 && !is_capturing
                );
                assert!(!routes.contains(&Blocking) || is_auxiliary || routes.contains(&Auxiliary));
            }
        }
    }
}
