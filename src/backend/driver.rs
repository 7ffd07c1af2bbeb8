//! The library's checked wrapper around a [`Backend`].
//!
//! Driver calls are methods of [`ActiveDriver`], which borrows from a guard that keeps the context
//! current and keeps teardown waiting. Every error passes through the [`HealthMonitor`].

use std::ffi::CStr;
use std::marker::PhantomData;
use std::time::Duration;

use cudarc::driver::LaunchConfig;

use super::health::HealthMonitor;
use super::interface::Backend;
use super::types::*;
use crate::error::{Error, Result, error};
use crate::placement::Placement;
use crate::sync::{CallGuard, CallTracker, fork};

pub(crate) struct Driver {
    pub backend: Box<dyn Backend>,
    pub info: Info,
    pub health: HealthMonitor,
    pub calls: CallTracker,
}

/// Keeps a context current on this thread.
pub(crate) struct CurrentGuard<'a> {
    driver: &'a Driver,
    switch: Switch,
    same_thread: PhantomData<*const ()>,
}

impl Drop for CurrentGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Switch::Restore(previous) = self.switch
            && !fork::in_child()
        {
            // SAFETY: `previous` is what `enter` returned on this thread.
            unsafe { self.driver.backend.leave(previous) }
        }
    }
}

impl CurrentGuard<'_> {
    /// # Safety
    /// The context's resources cannot be released meanwhile by another thread, and the caller uses
    /// none that have been.
    pub unsafe fn assume_active(&self) -> ActiveDriver<'_> {
        ActiveDriver(self.driver, PhantomData)
    }
}

/// A call in progress, with the context current.
pub(crate) struct CurrentCallGuard<'a> {
    current: CurrentGuard<'a>,
    _call: CallGuard<'a>,
}

impl CurrentCallGuard<'_> {
    #[inline(always)]
    pub fn driver(&self) -> ActiveDriver<'_> {
        ActiveDriver(self.current.driver, PhantomData)
    }
}

/// For `'g`, the context is current and its events, queues and memory are not released.
#[derive(Clone, Copy)]
pub(crate) struct ActiveDriver<'g>(&'g Driver, PhantomData<*const ()>);

impl std::ops::Deref for ActiveDriver<'_> {
    type Target = Driver;

    #[inline(always)]
    fn deref(&self) -> &Driver {
        self.0
    }
}

#[cold]
pub(crate) fn unsupported_error(feature: &str) -> Error {
    error!(Unsupported, "this back end does not support {feature}")
}

impl Driver {
    pub fn new(backend: Box<dyn Backend>) -> Self {
        let info = backend.info();
        Self { backend, info, health: HealthMonitor::default(), calls: CallTracker::default() }
    }

    /// Begins a call that does not need the context to be current.
    #[inline(always)]
    pub fn begin_call(&self) -> Result<CallGuard<'_>> {
        fork::check()?;
        self.health.check()?;
        self.calls.enter()
    }

    #[inline(always)]
    pub fn begin_current_call(&self) -> Result<CurrentCallGuard<'_>> {
        let call = self.begin_call()?;
        Ok(CurrentCallGuard { current: self.make_current()?, _call: call })
    }

    /// Makes the context current, even after a fault, so that it can be released.
    #[inline(always)]
    pub fn make_current(&self) -> Result<CurrentGuard<'_>> {
        if self.health.is_lost() {
            return Err(self.health.mark_lost());
        }
        let switch = self.observe(self.backend.enter())?;
        Ok(CurrentGuard { driver: self, switch, same_thread: PhantomData })
    }

    /// Returns a guard that makes no driver call, for forgetting a context that is lost.
    pub fn mark_lost(&self) -> CurrentGuard<'_> {
        self.health.mark_lost();
        CurrentGuard { driver: self, switch: Switch::None, same_thread: PhantomData }
    }

    /// The checks of a call, for paths that touch nothing that teardown frees.
    #[inline(always)]
    pub fn check_usable(&self) -> Result<()> {
        fork::check()?;
        self.health.check()?;
        self.calls.check_open()?;
        self.check_identity()
    }

    /// Asks the driver whether the context is still the one attached.
    #[inline(always)]
    pub fn check_identity(&self) -> Result<()> {
        if self.backend.is_alive() { Ok(()) } else { Err(self.health.mark_lost()) }
    }

    pub fn check_device(&self, device: usize) -> Result<()> {
        let count = self.info.devices;
        if device >= count {
            return Err(
                error!(InvalidArgument, "the context has {count} devices").on_device(device)
            );
        }
        Ok(())
    }

    /// # Safety
    /// The queue is live, and the context is current if the queue needs that.
    #[inline(always)]
    pub unsafe fn is_capturing(&self, queue: RawQueue) -> Result<bool> {
        let Some(graphs) = self.backend.graphs() else { return Ok(false) };
        // SAFETY: the caller's promise.
        self.observe(unsafe { graphs.is_capturing(queue) })
    }

    /// # Safety
    /// As for [`Kernels::launch_if_current`](super::Kernels::launch_if_current).
    #[inline(always)]
    pub unsafe fn launch_if_current(
        &self,
        queue: RawQueue,
        kernel: RawKernel,
        config: &LaunchConfig,
        arguments: &[Argument<'_>],
    ) -> Result<bool> {
        let Some(kernels) = self.backend.kernels() else { return Ok(false) };
        // SAFETY: the caller's promise.
        self.observe(unsafe { kernels.launch_if_current(queue, kernel, config, arguments) })
    }

    /// Runs a release. It does nothing once the context is lost, and after a fault its error says
    /// nothing new.
    pub fn release(&self, release: impl FnOnce(&dyn Backend) -> Result<()>) -> Result<()> {
        if self.health.is_lost() {
            return Ok(());
        }
        self.observe(release(&*self.backend)).or_else(Error::ignore_fatal)
    }

    #[inline(always)]
    fn observe<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| self.health.observe(error))
    }
}

/// Each method is the back end's of the same name, with the same safety requirements.
macro_rules! forward {
    ($([$($unsafe:tt)?] fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty
        $(, in $group:ident $feature:literal)?;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        pub $($unsafe)? fn $name(self, $($argument: $type),*) -> Result<$output> {
            let target = self.0.backend.as_ref()$(.$group().ok_or_else(|| unsupported_error($feature))?)?;
            // SAFETY: the caller's promise.
            self.observe(unsafe { target.$name($($argument),*) })
        }
    )*};
}

impl ActiveDriver<'_> {
    forward! {
        [] fn allocate(device: usize, bytes: usize, placement: Placement) -> u64;
        [unsafe] fn copy(submission: Submission<'_>, transfer: &Transfer) -> ();
        [unsafe] fn record(queue: RawQueue, event: &mut RawEvent) -> ();
        [unsafe] fn wait(queue: RawQueue, event: RawEvent) -> ();
        [unsafe] fn is_complete(event: RawEvent) -> bool;
        [unsafe] fn block_on(event: RawEvent) -> ();
        [unsafe] fn is_idle(queue: RawQueue, timeout: Duration) -> bool;
        [unsafe] fn symbol(module: RawModule, device: usize, name: &CStr) -> Option<Symbol>;
        [] fn create_event() -> RawEvent, in reusable_events "reusable events";
        [] fn create_queue(device: usize) -> RawQueue, in queues "creating queues";
        [unsafe] fn zero(submission: Submission<'_>, address: u64, len: usize) -> (), in zeroing "zeroing";
        [] fn load_scatter(device: usize) -> (), in scatter "scattering";
        [unsafe] fn enqueue_scatter(submission: Submission<'_>, piece_count: usize, table: Table<'_>) -> (), in scatter "scattering";
        [unsafe] fn enqueue_broadcast(submission: Submission<'_>, targets: &[u64], source: &[u8]) -> bool, in broadcast "broadcasts";
        [unsafe] fn copy_peer(submission: Submission<'_>, source: usize, transfer: &Transfer) -> (), in peer_copies "peer copies";
        [] fn load(code: Code<'_>) -> RawModule, in modules "loading code";
        [unsafe] fn kernel(module: RawModule, name: &CStr) -> Option<RawKernel>, in kernels "launching kernels";
        [unsafe] fn launch(submission: Submission<'_>, kernel: RawKernel, config: &LaunchConfig, arguments: &[Argument<'_>]) -> (), in kernels "launching kernels";
        [] fn is_any_thread_capturing() -> bool, in graphs "graphs";
        [unsafe] fn keep_with_graph(queue: RawQueue, resource: Box<dyn Send>) -> (), in graphs "graphs";
    }
}
