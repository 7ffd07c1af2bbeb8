//! Tracks the calls and the live resources of any back end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Adaptor, Call, Operation};
use crate::Result;
use crate::backend::{Endpoint, Memory, RawEvent, Switch};

/// An [`Adaptor`] that counts calls and context switches, tracks what is alive, and notes every
/// release or use of something that is not. Clones share their state; use one for each context.
/// Apply it before [`Faults`](super::Faults), so that it sees only calls that reach the back end.
#[derive(Clone, Debug, Default)]
pub struct Audit(Arc<Mutex<AuditState>>);

#[derive(Debug, Default)]
struct AuditState {
    calls: BTreeMap<Operation, usize>,
    switches: usize,
    allocations: BTreeMap<u64, usize>,
    events: BTreeSet<usize>,
    queues: BTreeSet<usize>,
    modules: BTreeSet<usize>,
    violations: Vec<String>,
}

impl Audit {
    /// Creates an audit that has seen nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// The calls of each operation since the last time this was asked.
    pub fn take_calls(&self) -> BTreeMap<Operation, usize> {
        std::mem::take(&mut self.0.lock().calls)
    }

    /// The times that the context was made current since the last time this was asked.
    pub fn take_switches(&self) -> usize {
        std::mem::take(&mut self.0.lock().switches)
    }

    /// The address and length of each live allocation.
    pub fn allocations(&self) -> Vec<(u64, usize)> {
        self.0.lock().allocations.iter().map(|(&address, &len)| (address, len)).collect()
    }

    /// The number of live events.
    pub fn events(&self) -> usize {
        self.0.lock().events.len()
    }

    /// What went wrong so far.
    pub fn violations(&self) -> Vec<String> {
        self.0.lock().violations.clone()
    }

    /// # Panics
    /// If anything went wrong, or any allocation, event, queue or module is alive.
    #[track_caller]
    pub fn assert_all_released(&self) {
        let problems = self.problems();
        assert!(problems.is_empty(), "{problems:#?}");
    }

    /// The violations, and what is still alive.
    pub(super) fn problems(&self) -> Vec<String> {
        let state = self.0.lock();
        let alive = [
            (state.allocations.len(), "allocations"),
            (state.events.len(), "events"),
            (state.queues.len(), "queues"),
            (state.modules.len(), "modules"),
        ];
        let left = alive.into_iter().filter(|&(count, _)| count > 0);
        let left = left.map(|(count, what)| format!("{count} {what} are left"));
        state.violations.iter().cloned().chain(left).collect()
    }
}

impl AuditState {
    fn require(&mut self, holds: bool, call: &Call<'_>, problem: &str) {
        if !holds {
            self.violations.push(format!("{problem}: {call:?}"));
        }
    }

    /// A range may be the application's own, but one that starts in our memory must end in it.
    fn check_range(&mut self, call: &Call<'_>, address: u64, len: usize, must_be_ours: bool) {
        let end =
            self.allocations.range(..=address).next_back().map(|(&base, &size)| base + size as u64);
        let holds = end
            .filter(|&end| address < end)
            .map_or(!must_be_ours, |end| address + len as u64 <= end);
        self.require(holds, call, "a range is not inside one live allocation");
    }
}

// Releases are recorded before the call, because another thread may get the same handle right after.
impl Adaptor for Audit {
    fn before(&self, call: &Call<'_>) -> Result<()> {
        let state = &mut *self.0.lock();
        *state.calls.entry(call.operation).or_default() += 1;
        let event = call.event.filter(|&event| event != RawEvent::NONE).map(|event| event.0);
        let alive = match call.operation {
            Operation::Free => {
                call.range.is_some_and(|(address, _)| state.allocations.remove(&address).is_some())
            }
            Operation::DestroyEvent => event.is_some_and(|event| state.events.remove(&event)),
            Operation::DestroyQueue => {
                call.queue.is_some_and(|queue| state.queues.remove(&queue.0))
            }
            Operation::Unload => call.module.is_some_and(|module| state.modules.remove(&module.0)),
            Operation::Record | Operation::IsComplete | Operation::BlockOn => {
                event.is_none_or(|event| state.events.contains(&event))
            }
            _ => true,
        };
        state.require(alive, call, "it is not alive in this context");
        if let (Operation::Zero, Some((address, len))) = (call.operation, call.range) {
            state.check_range(call, address, len, true);
        }
        for (endpoint, len) in
            call.transfer.iter().flat_map(|copy| [(copy.to, copy.len), (copy.from, copy.len)])
        {
            if let Endpoint::Device(address, Memory::Allocated(_)) = endpoint {
                state.check_range(call, address, len, false);
            }
        }
        Ok(())
    }

    fn after(&self, call: &Call<'_>) {
        let state = &mut *self.0.lock();
        match call.operation {
            Operation::Allocate => state.allocations.extend(call.range),
            Operation::CreateEvent | Operation::Record => {
                state.events.extend(call.event.map(|event| event.0))
            }
            Operation::CreateQueue => state.queues.extend(call.queue.map(|queue| queue.0)),
            Operation::Load => state.modules.extend(call.module.map(|module| module.0)),
            Operation::Enter => state.switches += usize::from(call.switch != Some(Switch::None)),
            _ => {}
        }
    }
}
