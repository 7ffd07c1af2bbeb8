//! Exclusive use: a section of one queue's work that is atomic for a set of globals.
//!
//! The host locks the instances' hazards while the section is enqueued. The device waits for the last
//! section's event, and the next waits for this one's.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;

use smallvec::SmallVec;

use crate::backend::driver::CurrentCallGuard;
use crate::error::{Result, error};
use crate::instance::{HazardGuard, HazardTracker};
use crate::queue::{CommandEncoder, QueueId, QueueSet, QueueState};
use crate::sync::{fork, thread_local};

thread_local! {
    /// The queue of this thread's exclusive use.
    static SECTION_QUEUE: Cell<Option<QueueId>> = const { Cell::new(None) };
    /// The addresses of its trackers, in order. It has no destructor, so it works at thread exit.
    static SECTION_HAZARDS: RefCell<ManuallyDrop<SmallVec<usize, 8>>> =
        const { RefCell::new(ManuallyDrop::new(SmallVec::new())) };
}

fn get_address(hazards: &HazardTracker) -> usize {
    std::ptr::from_ref(hazards).addr()
}

/// Returns the one order in which hazards are locked, which rules out deadlock.
pub(super) fn sort_into_lock_order<'a>(
    hazards: impl Iterator<Item = &'a HazardTracker>,
) -> SmallVec<&'a HazardTracker, 8> {
    let mut hazards: SmallVec<_, 8> = hazards.collect();
    hazards.sort_unstable_by_key(|each| get_address(each));
    hazards.dedup_by_key(|each| get_address(each));
    hazards
}

/// Tells whether this thread is inside an exclusive use, which must then cover the copy. Any other
/// copy could wait for a thread that is waiting for this one.
#[inline(always)]
pub(super) fn check_covers(queue: QueueId, hazards: &[&HazardTracker]) -> Result<bool> {
    let Some(section_queue) = SECTION_QUEUE.with(Cell::get) else { return Ok(false) };
    let is_held = |each: &&HazardTracker| {
        SECTION_HAZARDS.with(|held| held.borrow().binary_search(&get_address(each)).is_ok())
    };
    if section_queue != queue || !hazards.iter().all(is_held) {
        return Err(error!(
            WouldDeadlock,
            "inside an exclusive use, a copy must be of its globals and on its queue"
        ));
    }
    Ok(true)
}

/// An exclusive use in progress on this thread.
pub(crate) struct ExclusiveUse<'a> {
    queues: &'a QueueSet,
    queue: &'a QueueState,
    /// `None` once it has ended.
    states: Option<SmallVec<HazardGuard<'a>, 4>>,
    call: CurrentCallGuard<'a>,
}

impl<'a> ExclusiveUse<'a> {
    pub fn check_not_nested() -> Result<()> {
        match SECTION_QUEUE.with(Cell::get) {
            Some(_) => Err(error!(WouldDeadlock, "exclusive uses cannot be nested")),
            None => Ok(()),
        }
    }

    /// # Safety
    /// The queue is registered with `queues` for `'a`, is not capturing, and is ordered after the
    /// initialisation of the instances that `hazards` belong to.
    pub unsafe fn begin(
        call: CurrentCallGuard<'a>,
        (queues, queue): (&'a QueueSet, &'a QueueState),
        hazards: &[&'a HazardTracker],
    ) -> Result<Self> {
        let hazards = sort_into_lock_order(hazards.iter().copied());
        let mut states: SmallVec<_, 4> = hazards.iter().map(|each| each.lock()).collect();
        for (hazards, state) in hazards.iter().zip(&mut states) {
            let bits = hazards.start_tracking();
            for other in if bits == 0 { Vec::new() } else { queues.find_by_bits(bits) } {
                // No later use would look at these logs again.
                let logged = queues.log_queue_end(call.driver(), &other);
                logged.map_err(|cause| call.driver().health.mark_faulted(&cause))?;
                state.copies.entries.extend(
                    other
                        .log
                        .lock()
                        .entries
                        .iter()
                        .map(|(event, copy)| (event.clone(), copy.queue)),
                );
            }
        }
        // SAFETY: the caller's promise.
        let (mut encoder, mut last_event) =
            (unsafe { CommandEncoder::uncaptured(call.driver(), queues, queue) }, None);
        for (event, other) in
            states.iter().flat_map(|state| state.exclusive.iter().chain(&state.copies.entries))
        {
            if !last_event.replace(event).is_some_and(|last| last.is(event)) {
                encoder.wait_for_queue(*other, event)?;
            }
        }
        drop(encoder);
        SECTION_QUEUE.with(|section| section.set(Some(queue.id())));
        SECTION_HAZARDS
            .with(|held| held.borrow_mut().extend(hazards.iter().map(|each| get_address(each))));
        Ok(Self { queues, queue, states: Some(states), call })
    }

    /// Lets the next use begin once the work now on the queue has ended.
    pub fn end(&mut self) -> Result<()> {
        let Some(mut states) = self.states.take() else { return Ok(()) };
        SECTION_QUEUE.with(|section| section.set(None));
        SECTION_HAZARDS.with(|held| drop(std::mem::take(&mut **held.borrow_mut())));
        if fork::in_child() {
            std::mem::forget(states);
            return fork::check();
        }
        let driver = self.call.driver();
        // The section may have left another context current.
        let _current = driver.make_current();
        // SAFETY: the queue is registered for `'a`.
        let mut encoder = unsafe {
            CommandEncoder::new(driver, self.queues, self.queue)
                .unwrap_or_else(|_| CommandEncoder::uncaptured(driver, self.queues, self.queue))
        };
        encoder.refuse_capture("ending an exclusive use")?;
        let event = encoder.submit().inspect_err(|_| _ = encoder.wait_after_error())?;
        for state in &mut states {
            state.exclusive = Some((event.clone(), encoder.queue_id()));
            state.copies.entries.clear();
        }
        Ok(())
    }
}

impl Drop for ExclusiveUse<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            tracing::warn!(%error, "an exclusive use ended with an error");
        }
    }
}
