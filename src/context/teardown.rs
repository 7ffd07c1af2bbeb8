//! Advances an attachment from `Open` to `Released`.

use std::any::Any;

use super::attachments::remove_attachment;
use super::lifecycle::Phase;
use super::reclaim::{Trigger, check_may_wait, release_retired, wait_for_destroyed_graphs};
use super::state::ContextState;
use crate::backend::driver::CurrentGuard;
use crate::error::{Result, catch_panic, run_all};
use crate::sync::{NoDrainGuard, fork};

/// Refuses new calls. A later `advance_teardown` does the rest.
pub(crate) fn close_context(state: &ContextState) {
    state.lifecycle.begin_closing();
    state.driver.calls.close();
}

/// Goes through as many phases as it can. `get_context` returns the hooks' argument.
///
/// If `is_final_attempt`, it waits up to `graph_release_delay` for the driver to release what
/// destroyed graphs retained.
pub(super) fn advance_teardown(
    state: &ContextState,
    (trigger, is_final_attempt): (Trigger, bool),
    get_context: &dyn Fn() -> Box<dyn Any>,
) -> Result<()> {
    fork::check()?;
    let ContextState { driver, lifecycle, .. } = state;
    let _span = tracing::debug_span!("teardown", backend = driver.info.name).entered();
    if lifecycle.phase() == Phase::Released {
        return driver.health.check();
    }
    // Dropped last, because it may end the native context.
    let _find_owner = state.find_owner.lock().clone();
    let current = match driver.make_current() {
        Err(error) if driver.health.is_lost() => return forget_context(state).and(Err(error)),
        current => current?,
    };
    check_may_wait(state, &current)?;
    lifecycle.run_exclusively(|| {
        close_context(state);
        let mut hooks = Ok(());
        if lifecycle.phase() == Phase::Closing {
            driver.calls.drain();
            wait_until_idle(state, trigger)?;
            if let Some(result) = run_user_hooks(state, get_context) {
                wait_until_idle(state, trigger)
                    .map_err(|error| result.clone().err().unwrap_or(error))?;
                hooks = result;
            }
        } else if state.queues.memory.retired.has_graph_resources() {
            // A destroyed graph retains its resources until its last replay ends.
            wait_until_idle(state, trigger)?;
        }
        if lifecycle.phase() == Phase::Released {
            return driver.health.check();
        }
        if is_final_attempt {
            wait_for_destroyed_graphs(state);
        }
        let released = release_all(state, trigger);
        driver.health.check().and(hooks).and(released)
    })
}

/// Forgets a context that has ended by itself. No driver call is made and no user hook runs.
pub(crate) fn forget_context(state: &ContextState) -> Result<()> {
    drop(state.driver.mark_lost());
    close_context(state);
    if NoDrainGuard::check_absent().is_err() {
        return Ok(());
    }
    state.lifecycle.run_exclusively(|| {
        state.driver.calls.drain();
        while state.lifecycle.take_hook(None).is_some() {}
        release_all(state, Trigger::Explicit)
    })
}

/// User code may have left another context current.
fn restore_current(state: &ContextState) -> Result<CurrentGuard<'_>> {
    let driver = &state.driver;
    driver
        .make_current()
        .or_else(|error| if driver.health.is_lost() { Ok(driver.mark_lost()) } else { Err(error) })
}

fn wait_until_idle(state: &ContextState, trigger: Trigger) -> Result<()> {
    let current = restore_current(state)?;
    // SAFETY: only this thread can release anything, and it has not.
    state.queues.wait_until_idle(unsafe { current.assume_active() }, trigger.may_synchronize(state))
}

/// Returns `None` if there were no hooks. A hook may add others.
fn run_user_hooks(
    state: &ContextState,
    get_context: &dyn Fn() -> Box<dyn Any>,
) -> Option<Result<()>> {
    let mut hooks = std::iter::from_fn(|| state.lifecycle.take_hook(None)).peekable();
    let context = hooks.peek().map(|_| get_context())?;
    Some(state.driver.calls.run_exempt(|| {
        run_all(hooks.map(|hook| {
            let _current = restore_current(state);
            catch_panic("a teardown hook", || hook(&*context))
        }))
    }))
}

/// The library's own hooks, last in first out. They run again at the next attempt, in case one failed.
fn release_all(state: &ContextState, trigger: Trigger) -> Result<()> {
    let ContextState { driver, queues, lifecycle, .. } = state;
    let (_lock, _no_drain) = (state.reclaim_lock.lock(), NoDrainGuard::new());
    lifecycle.set_phase(Phase::Quiesced);
    queues.memory.retired.drop_graph_resources();
    state.instances.clear();
    let result = run_all(state.services.list().iter().rev().map(|service| service.release(driver)));
    let result = result.and(state.images.remove_all(driver));

    let current = restore_current(state).map_err(|error| result.clone().err().unwrap_or(error))?;
    // SAFETY: the context is closed and idle, and `release_retired` drains the last calls.
    let result = unsafe {
        let active = current.assume_active();
        let released = release_retired(state, active, trigger, true);
        queues.clear();
        result.and(released).and(queues.destroy_pools(active))
    };
    let is_retained = !driver.health.is_lost() && queues.memory.count_resources() != (0, 0);
    if result.is_ok() {
        lifecycle.set_phase(if is_retained { Phase::Retained } else { Phase::Released });
    }
    if lifecycle.phase() == Phase::Released {
        let find_owner = state.find_owner.lock().take();
        remove_attachment(state);
        drop(find_owner);
    }
    result
}
