//! Identities and threads.

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// Yields the processor for about as long as a wake-up takes.
pub(crate) fn sleep_briefly() {
    if cfg!(not(any(device_global_shuttle, device_global_loom))) {
        std::thread::sleep(Duration::from_micros(20));
    }
}

/// Cached, because `available_parallelism` reads files.
pub(crate) fn count_cores() -> usize {
    static COUNT: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *COUNT
}

/// Returns a number that is never zero and never returned twice in a process.
pub(crate) fn next_unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// It also works while the thread's destructors run.
#[inline]
pub(crate) fn current_thread_id() -> u64 {
    super::thread_local!(
        static ID: Cell<u64> = const { Cell::new(0) };
    );
    ID.with(|id| {
        if id.get() == 0 {
            id.set(next_unique_id());
        }
        id.get()
    })
}
