//! The phase of an attachment, and the user's teardown hooks.

use std::any::Any;
use std::sync::atomic::Ordering::SeqCst;

use crate::error::{Result, catch_panic, error};
use crate::sync::{AtomicU32, Condvar, Mutex, current_thread_id, next_unique_id};

/// The phases in their order. Only the last two can alternate with `Quiesced`.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Phase {
    Open,
    /// New calls are refused. Work may be running, and the user's hooks have yet to.
    Closing,
    /// No work is left, and the user's hooks have run.
    Quiesced,
    /// Only what a view or a graph retains is left.
    Retained,
    Released,
}

/// Names a teardown hook, for [`Context::remove_hook`](crate::Context::remove_hook).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HookId(pub(crate) u64);

/// Its argument is a `Context`, which this layer does not know.
pub(crate) type Hook = Box<dyn FnOnce(&dyn Any) -> Result<()> + Send>;

#[derive(Default)]
pub(crate) struct Lifecycle {
    phase: AtomicU32,
    state: Mutex<LifecycleState>,
    teardown_ended: Condvar,
}

#[derive(Default)]
struct LifecycleState {
    hooks: Vec<(HookId, Hook)>,
    /// The thread that is tearing down. It is not a lock, so that hooks run with none held.
    teardown_thread: Option<u64>,
}

impl Lifecycle {
    #[inline]
    pub fn phase(&self) -> Phase {
        use Phase::*;
        [Open, Closing, Quiesced, Retained, Released][self.phase.load(SeqCst) as usize]
    }

    pub(super) fn set_phase(&self, phase: Phase) {
        self.phase.store(phase as u32, SeqCst);
    }

    pub(super) fn begin_closing(&self) {
        let _state = self.state.lock();
        if self.phase() == Phase::Open {
            self.set_phase(Phase::Closing);
        }
    }

    /// Whether teardown has begun, has not finished, and is not running.
    pub(super) fn has_deferred_teardown(&self) -> bool {
        !matches!(self.phase(), Phase::Open | Phase::Released)
            && self.state.lock().teardown_thread.is_none()
    }

    pub(super) fn is_torn_down_by_this_thread(&self) -> bool {
        self.state.lock().teardown_thread == Some(current_thread_id())
    }

    /// Runs `teardown` once no other thread is doing so.
    pub(super) fn run_exclusively(&self, teardown: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut state = self.state.lock();
        while let Some(thread) = state.teardown_thread {
            if thread == current_thread_id() {
                return Err(error!(
                    WouldDeadlock,
                    "a teardown hook cannot tear down its own context"
                ));
            }
            self.teardown_ended.wait(&mut state);
        }
        state.teardown_thread = Some(current_thread_id());
        drop(state);
        let result = catch_panic("teardown", teardown);
        self.state.lock().teardown_thread = None;
        self.teardown_ended.notify_all();
        result
    }

    pub fn add_hook(&self, hook: Hook) -> HookId {
        let id = HookId(next_unique_id());
        self.state.lock().hooks.push((id, hook));
        id
    }

    /// Removes the hook `id`, or the latest.
    pub fn take_hook(&self, id: Option<HookId>) -> Option<Hook> {
        let hooks = &mut self.state.lock().hooks;
        let index = hooks.iter().rposition(|(each, _)| id.is_none_or(|id| id == *each))?;
        Some(hooks.remove(index).1)
    }
}
