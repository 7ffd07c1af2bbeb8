//! The methods of an [`Event`].

use crate::backend::RawEvent;
use crate::backend::driver::ActiveDriver;
use crate::context::{Event, Phase};
use crate::error::{Result, error};
use crate::queue::{CommandEncoder, PooledEvent};
use crate::sync::fork;

impl std::fmt::Debug for Event {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Event").field(&self.split().0.map(PooledEvent::raw)).finish()
    }
}

/// What a copy waits for, besides initialisation and exclusive uses.
#[derive(Clone, Copy, Default)]
pub(crate) struct Dependencies<'a> {
    pub(super) events: &'a [&'a Event],
    /// The native events of an event-based call, which `Queue::wait_list` vouches for.
    pub(super) wait_list: Option<&'a [RawEvent]>,
}

impl Dependencies<'_> {
    /// Comes first in a call.
    #[inline(always)]
    pub(super) fn select_ordering(self, encoder: &mut CommandEncoder<'_>) -> Result<()> {
        self.wait_list.map_or(Ok(()), |_| encoder.use_wait_lists())
    }

    #[inline]
    pub(super) fn order_before(self, encoder: &mut CommandEncoder<'_>) -> Result<()> {
        self.events.iter().try_for_each(|event| event.order_before(encoder))?;
        // SAFETY: see `wait_list`.
        self.wait_list
            .into_iter()
            .flatten()
            .try_for_each(|&event| unsafe { encoder.wait_for_raw(event) })
    }
}

impl Event {
    /// Tells whether the work has ended.
    pub fn is_complete(&self) -> Result<bool> {
        self.query(PooledEvent::is_complete)
    }

    /// Blocks until the work has ended.
    pub fn wait(&self) -> Result<()> {
        self.wait_without_reclaim().map(|()| self.split().2.finish_blocking_call())
    }

    pub(super) fn wait_without_reclaim(&self) -> Result<()> {
        self.query(|event, driver| event.wait(driver).map(|()| true)).map(drop)
    }

    /// The native handle, valid until this event is dropped or its context is torn down.
    pub fn raw(&self) -> Result<RawEvent> {
        self.split().2.state().driver.check_usable()?;
        Ok(self.get_recorded()?.raw())
    }

    pub(crate) fn get_recorded(&self) -> Result<&PooledEvent> {
        self.split().0.ok_or_else(|| error!(Capturing, "the event's work was captured, not run"))
    }

    fn query(
        &self,
        is_complete: impl FnOnce(&PooledEvent, ActiveDriver<'_>) -> Result<bool>,
    ) -> Result<bool> {
        fork::check()?;
        let (event, state) = (self.get_recorded()?, self.split().2.state());
        // Teardown may be waiting for this very work.
        let _call = state.driver.calls.enter_even_if_closed();
        let is_quiesced = state.lifecycle.phase() >= Phase::Quiesced;
        state.driver.health.check()?;
        if is_quiesced {
            return Ok(true);
        }
        let current = state.driver.make_current()?;
        // SAFETY: once quiesced, teardown drains the calls again before it destroys the events.
        let driver = unsafe { current.assume_active() };
        let is_complete = is_complete(event, driver)?;
        if is_complete {
            state.queues.poll(driver)?;
        }
        Ok(is_complete)
    }

    /// Orders later work of the encoder after this event.
    pub(crate) fn order_before(&self, encoder: &mut CommandEncoder<'_>) -> Result<()> {
        let (event, queue, context) = self.split();
        if !std::ptr::eq(&context.state().queues, encoder.queues()) {
            return Err(error!(WrongContext, "the event belongs to another context"));
        }
        match (event, encoder.is_capturing()) {
            (None, true) if queue == encoder.queue_id() => Ok(()),
            (Some(event), true) if event.is_complete(encoder.driver())? => Ok(()),
            (Some(_), true) => {
                Err(error!(Capturing, "a graph cannot wait for unfinished work outside it"))
            }
            _ => encoder.wait_for(self.get_recorded()?),
        }
    }
}
