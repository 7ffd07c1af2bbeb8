//! Fails a chosen call of any back end.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Adaptor, Call, Operation};
use crate::{Error, ErrorKind, Result};

/// An [`Adaptor`] that fails one call when told to. Clones share the plan.
#[derive(Clone, Debug, Default)]
pub struct Faults(Arc<Mutex<Plan>>);

#[derive(Debug, Default)]
struct Plan {
    /// The calls to let through, the one operation that counts, and the error.
    armed: Option<(usize, Option<Operation>, ErrorKind)>,
    failed: Option<Operation>,
}

impl Faults {
    /// Makes an adaptor that fails nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Fails the call after the next `skip`. An allocation runs out of memory, and any other call
    /// gives a driver error.
    pub fn fail_nth(&self, skip: usize) {
        *self.0.lock() = Plan { armed: Some((skip, None, ErrorKind::Driver)), failed: None };
    }

    /// Fails the next call of one operation, with an error of this kind.
    ///
    /// # Panics
    /// If the kind says that the context has stopped, which would be untrue.
    pub fn fail_next(&self, operation: Operation, kind: ErrorKind) {
        assert!(!Error::new(kind, "").is_fatal(), "an injected error cannot be fatal");
        *self.0.lock() = Plan { armed: Some((0, Some(operation), kind)), failed: None };
    }

    /// Tells whether the planned call has failed yet.
    pub fn has_failed(&self) -> bool {
        self.0.lock().failed.is_some()
    }

    /// Stops failing, and tells which call failed since the plan was set.
    pub fn disarm(&self) -> Option<Operation> {
        std::mem::take(&mut *self.0.lock()).failed
    }
}

impl Adaptor for Faults {
    fn before(&self, call: &Call<'_>) -> Result<()> {
        let mut plan = self.0.lock();
        let counts = |only: Option<Operation>| {
            call.operation != Operation::IsAlive && only.is_none_or(|only| only == call.operation)
        };
        match &mut plan.armed {
            Some((0, only, kind)) if counts(*only) => {
                let kind = if only.is_none() && call.operation == Operation::Allocate {
                    ErrorKind::OutOfMemory
                } else {
                    *kind
                };
                *plan = Plan { armed: None, failed: Some(call.operation) };
                return Err(Error::new(kind, format!("injected failure of {:?}", call.operation)));
            }
            Some((skip, only, _)) if counts(*only) => *skip -= 1,
            _ => {}
        }
        Ok(())
    }
}
