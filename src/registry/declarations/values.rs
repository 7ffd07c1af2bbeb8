//! The initial values of a registry's globals.

use std::sync::Arc;

use super::Declarations;
use crate::error::{Error, Result, error};
use crate::registry::entry::{InitialState, InitialValue, ValueOrigin};
use crate::registry::record::GlobalRecord;
use crate::sync::fork;

impl Declarations {
    /// Returns the globals that have a value outside their modules, by index.
    pub fn list_initial_states(&self) -> Result<Arc<[InitialState]>> {
        fork::check()?;
        if let Some(states) = self.0.read().initial_states.clone() {
            return Ok(states);
        }
        let (mut state, mut states, mut is_final) = (self.0.write(), Vec::new(), true);
        for entry in state.entries.iter_mut().flatten() {
            let record = &entry.record;
            if entry.origin != ValueOrigin::None
                && !record.image_scope
                && record.check_usable().is_ok()
            {
                entry.read_deferred_value()?;
                is_final &= entry.initial.is_some()
                    || entry.registrations.iter().all(|each| each.initial_address == 0);
                states.push((entry.record.clone(), entry.initial.clone()));
            }
        }
        let states = Arc::<[_]>::from(states);
        state.initial_states = is_final.then(|| states.clone());
        Ok(states)
    }

    pub fn get_initial_state(&self, record: &GlobalRecord) -> Result<InitialState> {
        fork::check()?;
        let mut state = self.0.write();
        let entry = state.require_entry(record)?;
        entry.read_deferred_value().map(|()| (entry.record.clone(), entry.initial.clone()))
    }

    /// Copies a deferred initial value, and stops reading that of the registration with `host_address`.
    pub fn detach_initial_value(&self, record: &GlobalRecord, host_address: usize) -> Result<()> {
        let mut state = self.0.write();
        let Some(entry) = state.get_entry(record) else { return Ok(()) };
        let result = entry.read_deferred_value();
        let own = entry.registrations.iter_mut().filter(|each| each.host_address == host_address);
        own.for_each(|registration| registration.initial_address = 0);
        result
    }

    /// Fails for a global that has neither a host declaration nor an initialiser in an image.
    pub fn check_declared(&self, records: &[Arc<GlobalRecord>]) -> Result<()> {
        let mut undeclared = records.iter().filter(|record| !record.is_declared()).peekable();
        if undeclared.peek().is_none() {
            return Ok(());
        }
        let mut state = self.0.write();
        undeclared.try_for_each(|record| match state.require_entry(record)?.origin {
            ValueOrigin::Declared | ValueOrigin::LinkedZeros => Ok(()),
            _ => Err(undeclared_error(record)),
        })
    }

    /// Returns the initial values for new instances. From then on, no declaration can change the
    /// globals' initial values, alignments or placements.
    pub fn start_instances<'a>(
        &self,
        records: impl Iterator<Item = &'a GlobalRecord>,
        mut visit: impl FnMut(&'a GlobalRecord, Option<InitialValue>),
    ) -> Result<()> {
        let mut state = self.0.write();
        for record in records {
            let entry = state.require_entry(record)?;
            if entry.origin == ValueOrigin::None {
                return Err(undeclared_error(record));
            }
            entry.read_deferred_value()?;
            entry.is_started_undeclared |= !record.is_declared();
            visit(record, entry.initial.clone());
        }
        Ok(())
    }
}

#[cold]
fn undeclared_error(record: &GlobalRecord) -> Error {
    record.annotate(error!(
        Undeclared,
        "an image uses it, but the host has not declared it; check the spelling, give it an \
         initialiser, or load the image with Manifest::allow_undeclared"
    ))
}
