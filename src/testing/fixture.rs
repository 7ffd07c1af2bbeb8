//! The fixture of this crate's own tests. It is not part of the interface.

#![allow(missing_docs)]

use super::adaptor::{Adapted, Operation};
use super::audit::Audit;
use super::faults::Faults;
use super::platform::{Graph, Native, Platform, Programmed};
use super::program::Program;
use crate::{Context, ContextBuilder, Error, ErrorKind, Queue, Registry, Result};

/// One attached context under an audit and a fault injector, with a queue on its first device.
pub struct Fixture<N = Box<dyn Native>> {
    pub registry: Registry,
    pub audit: Audit,
    pub faults: Faults,
    pub queue: Queue,
    pub context: Context,
    pub native: N,
}

impl<N> Fixture<N> {
    pub fn attach(
        builder: ContextBuilder,
        (native, registry): (N, &Registry),
        create_queue: impl FnOnce(&N, &Context) -> Result<Queue>,
    ) -> Result<Self> {
        let (audit, faults) = (Audit::new(), Faults::new());
        let audited =
            builder.registry(registry).wrap(|backend| Adapted::new(backend, audit.clone()));
        let context = audited.wrap(|backend| Adapted::new(backend, faults.clone())).attach()?;
        let queue = create_queue(&native, &context)?;
        Ok(Self { registry: registry.clone(), audit, faults, queue, context, native })
    }

    /// Returns how often `work` calls `operation`.
    pub fn count_calls<T>(
        &self,
        operation: Operation,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<usize> {
        self.audit.take_calls();
        work()?;
        Ok(self.audit.take_calls().get(&operation).copied().unwrap_or(0))
    }

    /// Runs `work` with one call of `operation` failed, and checks that there was such a call.
    #[track_caller]
    pub fn inject_fault<T>(
        &self,
        operation: Operation,
        kind: ErrorKind,
        work: impl FnOnce() -> T,
    ) -> T {
        self.faults.fail_next(operation, kind);
        let result = work();
        assert_eq!(self.faults.disarm(), Some(operation));
        result
    }

    pub fn count_allocated_bytes(&self) -> usize {
        self.audit.allocations().iter().map(|&(_, len)| len).sum()
    }

    /// Tears down, and checks that nothing is left.
    #[track_caller]
    pub fn finish(self) -> Result<()> {
        self.context.teardown()?;
        self.audit.assert_all_released();
        let report = self.context.report()?;
        assert!(report.is_empty(), "{report}");
        Ok(())
    }
}

impl Fixture {
    pub fn new(platform: &dyn Platform) -> Result<Self> {
        Self::with_registry(platform, &Registry::new(), 1)
    }

    pub fn with_registry(
        platform: &dyn Platform,
        registry: &Registry,
        device_count: usize,
    ) -> Result<Self> {
        let native = platform.native(device_count)?;
        Self::attach(native.builder()?, (native, registry), |native, context| {
            native.queue(context, 0)
        })
    }

    /// Starts a second attachment of the context.
    pub fn builder(&self) -> Result<ContextBuilder> {
        Ok(self.native.builder()?.registry(&self.registry))
    }

    pub fn create_queue(&self) -> Result<Queue> {
        self.native.queue(&self.context, 0)
    }

    pub fn load(&self, globals: &[(&str, usize)]) -> Result<Programmed> {
        self.load_program(&Program::new(globals.iter().copied()))
    }

    pub fn load_program(&self, program: &Program) -> Result<Programmed> {
        Programmed::load(&*self.native, &self.context, program)
    }

    /// Captures `work` on the fixture's queue.
    pub fn capture(&self, mut work: impl FnMut() -> Result<()>) -> Result<Box<dyn Graph>> {
        let mut result = Ok(());
        let graph = self.native.capture(&self.queue, &mut || result = work());
        result.and(graph)
    }
}

#[track_caller]
pub fn get_error_kind<T>(result: Result<T>) -> ErrorKind {
    result.err().expect("the call fails").kind()
}

/// Checks that a call has failed with `kind` and a message that contains `words`.
#[track_caller]
pub fn assert_error<T>(result: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let Err(error) = result else { panic!("the call succeeded, but {kind:?} was expected") };
    assert_eq!(error.kind(), kind, "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
    error
}
