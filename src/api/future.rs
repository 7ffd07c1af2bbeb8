//! Events as futures.
//!
//! One thread asks the drivers about the awaited events, at intervals that grow with each wait. That
//! works on every back end, also sees faults and teardown, and on CUDA wakes a task sooner than the
//! driver's callbacks or blocking events do.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::task::{self, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::context::Event;
use crate::error::{Result, catch_panic, error};
use crate::sync::fork;

/// An interval is a sixth of the wait so far, within these bounds.
const MIN_INTERVAL: Duration = Duration::from_micros(15);
const MAX_INTERVAL: Duration = Duration::from_millis(4);

struct AwaitedEvent {
    event: Event,
    start: Instant,
}

struct Reactor {
    /// By the time of the next query, and the event's id.
    schedule: BTreeMap<(Instant, usize), AwaitedEvent>,
    wakers: BTreeMap<usize, Vec<Waker>>,
    is_running: bool,
}

static REACTOR: Mutex<Reactor> =
    Mutex::new(Reactor { schedule: BTreeMap::new(), wakers: BTreeMap::new(), is_running: false });
static SCHEDULED: Condvar = Condvar::new();

/// An event is ready when its work has ended. A fault, or a teardown that begins before that has been
/// seen, gives an error. It works on any executor, and dropping it early is safe.
impl Future for Event {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        if self.is_ready()? {
            return Poll::Ready(Ok(()));
        }
        let (id, start, reactor) =
            (self.get_recorded()?.id(), Instant::now(), &mut *REACTOR.lock());
        if !reactor.is_running {
            let thread = std::thread::Builder::new().name("device-global".into());
            thread
                .spawn(run_reactor)
                .map_err(|cause| error!(OutOfMemory, "cannot start a thread: {cause}"))?;
            reactor.is_running = true;
        }
        let wakers = reactor.wakers.entry(id).or_default();
        if wakers.is_empty() {
            reactor
                .schedule
                .insert((start + MIN_INTERVAL, id), AwaitedEvent { event: self.clone(), start });
            SCHEDULED.notify_one();
        }
        if !wakers.iter().any(|waker| waker.will_wake(task.waker())) {
            wakers.push(task.waker().clone());
        }
        Poll::Pending
    }
}

impl Event {
    fn is_ready(&self) -> Result<bool> {
        fork::check()?;
        if self.get_recorded()?.is_seen_complete() {
            return Ok(true);
        }
        self.split().2.state().driver.check_usable()?;
        self.is_complete()
    }
}

fn run_reactor() {
    // SAFETY: it only lowers this thread's timer slack, from 50 µs to 1 µs.
    #[cfg(target_os = "linux")]
    unsafe {
        libc::prctl(libc::PR_SET_TIMERSLACK, 1000 as libc::c_ulong);
    }
    let mut reactor = REACTOR.lock();
    loop {
        let Some(first) = reactor.schedule.first_entry() else {
            SCHEDULED.wait(&mut reactor);
            continue;
        };
        let ((deadline, id), now) = (*first.key(), Instant::now());
        if now < deadline {
            SCHEDULED.wait_until(&mut reactor, deadline);
            continue;
        }
        let awaited = first.remove();
        // The task asks again, and so gets an error itself.
        if MutexGuard::unlocked(&mut reactor, || awaited.event.is_ready()) == Ok(false) {
            let interval = ((now - awaited.start) / 6).clamp(MIN_INTERVAL, MAX_INTERVAL);
            reactor.schedule.insert((now + interval, id), awaited);
            continue;
        }
        let wakers = reactor.wakers.remove(&id).unwrap_or_default();
        MutexGuard::unlocked(&mut reactor, || {
            drop(awaited);
            for waker in wakers {
                _ = catch_panic("a waker", || {
                    waker.wake();
                    Ok(())
                });
            }
        });
    }
}
