//! Polls an event for a short time, where that is cheaper than waiting for it.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::Result;

/// A small copy mostly ends within this time, and a blocking wait takes longer.
const TIMEOUT: Duration = Duration::from_micros(10);
const MAX_PAUSE: u8 = 63;

thread_local! {
    /// The waits left to do without polling, and how many a failure last cost.
    static PAUSE: Cell<(u8, u8)> = const { Cell::new((0, 0)) };
}

/// Tells whether the work has ended by the deadline, and calls `between` between two polls.
pub(super) fn ends_by(
    deadline: Instant,
    between: impl Fn(),
    is_complete: impl Fn() -> Result<bool>,
) -> Result<bool> {
    while !is_complete()? {
        if Instant::now() >= deadline {
            return Ok(false);
        }
        between();
    }
    Ok(true)
}

/// Comes before a wait on a CPU device, where a small copy ends sooner than a wait begins. After a
/// poll in vain this thread polls ever more rarely, since its work is long or the driver's workers
/// need its core.
pub(super) fn ends_soon(is_complete: impl Fn() -> Result<bool>) -> Result<bool> {
    let (left, length) = PAUSE.get();
    if left > 0 {
        PAUSE.set((left - 1, length));
        return Ok(false);
    }
    let has_ended = ends_by(Instant::now() + TIMEOUT, || (), is_complete)?;
    PAUSE.set(if has_ended { (0, 0) } else { (length, (2 * length + 1).min(MAX_PAUSE)) });
    Ok(has_ended)
}
