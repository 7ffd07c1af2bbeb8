//! The one wrapper around a back end, on which adaptors stack.

use std::ffi::CStr;
use std::sync::OnceLock;
use std::time::Duration;

use super::profile::HostPlatform;
use crate::backend::driver::unsupported_error;
use crate::backend::*;
use crate::error::{catch_panic, error};
use crate::{Error, LaunchConfig, Placement, Result};

/// A method of [`Backend`] that reaches the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is the method of its name")]
pub enum Operation {
    Allocate,
    Free,
    Copy,
    CopyPeer,
    Zero,
    LoadScatter,
    Scatter,
    CreateEvent,
    Record,
    Wait,
    IsComplete,
    BlockOn,
    DestroyEvent,
    Synchronize,
    CreateQueue,
    DestroyQueue,
    IsIdle,
    IsCapturing,
    KeepWithGraph,
    Load,
    Unload,
    Symbol,
    Kernel,
    Launch,
    IsAlive,
    Enter,
    Broadcast,
}

/// A call to a back end. Each field is set if the operation has such an argument or, afterwards,
/// such a result.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Call<'a> {
    /// The method.
    pub operation: Operation,
    /// The queue.
    pub queue: Option<RawQueue>,
    /// The event.
    pub event: Option<RawEvent>,
    /// The module.
    pub module: Option<RawModule>,
    /// The address and length that are allocated, freed (with length 0) or zeroed.
    pub range: Option<(u64, usize)>,
    /// The copy.
    pub transfer: Option<&'a Transfer>,
    /// The scatter's number of pieces, and its table.
    pub table: Option<(usize, Table<'a>)>,
    /// What entering did.
    pub switch: Option<Switch>,
}

/// Watches a back end's calls, and may fail them. [`Adapted`] applies one.
///
/// Once a method has panicked, every call fails with [`Panicked`](crate::ErrorKind::Panicked).
pub trait Adaptor: Send + Sync + 'static {
    /// Runs before a call. An error is returned in its place; `IsAlive` ignores it. One that says
    /// that the context has stopped becomes a [`Driver`](crate::ErrorKind::Driver) error, because the
    /// library would free memory that work still uses.
    fn before(&self, _call: &Call<'_>) -> Result<()> {
        Ok(())
    }

    /// Runs after a call that succeeded.
    fn after(&self, _call: &Call<'_>) {}
}

/// A back end under an [`Adaptor`], for [`ContextBuilder::wrap`](crate::ContextBuilder::wrap).
pub struct Adapted<A> {
    backend: Box<dyn Backend>,
    adaptor: A,
    profile: HostPlatform,
    /// Unwinding would hide from the library what a call has done.
    panic: OnceLock<Error>,
}

impl<A> std::fmt::Debug for Adapted<A> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Adapted").finish_non_exhaustive()
    }
}

impl Call<'_> {
    fn new(operation: Operation) -> Self {
        Self {
            operation,
            queue: None,
            event: None,
            module: None,
            range: None,
            transfer: None,
            table: None,
            switch: None,
        }
    }
}

/// Watches nothing.
impl Adaptor for () {}

impl Adapted<()> {
    /// Makes the back end claim less than it can do.
    pub(super) fn with_profile(backend: Box<dyn Backend>, profile: HostPlatform) -> Self {
        Self { profile, ..Self::new(backend, ()) }
    }
}

impl<A: Adaptor> Adapted<A> {
    /// Puts `adaptor` around `backend`.
    pub fn new(backend: Box<dyn Backend>, adaptor: A) -> Self {
        Self { profile: HostPlatform::Plain, backend, adaptor, panic: OnceLock::new() }
    }

    fn call<T>(
        &self,
        mut call: Call<'_>,
        run: impl FnOnce(&mut Call<'_>) -> Result<T>,
    ) -> Result<T> {
        self.before(&call)?;
        run(&mut call).inspect(|_| self.after(&call))
    }

    /// The adaptor also sees a `Wait` for each event of the wait list, and a `Record` for its own.
    fn submit(
        &self,
        call: Call<'_>,
        Submission { queue, wait_list, event }: Submission<'_>,
        run: impl FnOnce(Submission<'_>) -> Result<()>,
    ) -> Result<()> {
        let describe = |operation, event| Call {
            queue: Some(queue),
            event: Some(event),
            ..Call::new(operation)
        };
        wait_list
            .iter()
            .try_for_each(|&event| self.call(describe(Operation::Wait, event), |_| Ok(())))?;
        self.call(Call { queue: Some(queue), ..call }, |_| match event {
            Some(event) => self.call(describe(Operation::Record, *event), |call| {
                run(Submission { queue, wait_list, event: Some(event) })
                    .map(|()| call.event = Some(*event))
            }),
            None => run(Submission { queue, wait_list, event: None }),
        })
    }

    fn before(&self, call: &Call<'_>) -> Result<()> {
        match self.run_adaptor(|adaptor| adaptor.before(call))? {
            Err(claim) if claim.is_fatal() => Err(error!(Driver, "an adaptor says: {claim}")),
            result => result,
        }
    }

    fn after(&self, call: &Call<'_>) {
        let _fails_the_next_call = self.run_adaptor(|adaptor| adaptor.after(call));
    }

    fn run_adaptor<T>(&self, method: impl FnOnce(&A) -> T) -> Result<T> {
        self.panic.get().cloned().map_or(Ok(()), Err)?;
        catch_panic("an adaptor", || Ok(method(&self.adaptor)))
            .map_err(|panic| self.panic.get_or_init(|| panic).clone())
    }
}

/// Each entry is a method, its operation, the call's fields, and a field that its result sets.
macro_rules! forward {
    (@target $backend:expr, ()) => { $backend };
    (@target $backend:expr, ($group:ident)) => { $backend.$group().ok_or_else(|| unsupported_error(stringify!($group)))? };
    ($group:tt: $([$($unsafe:tt)?] fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty
        = $operation:ident { $($field:ident: $value:expr),* } $(then $set:ident = |$result:pat_param| $made:expr)?;)*) => {$(
        #[allow(unused_unsafe, unused_variables)]
        $($unsafe)? fn $name(&self, $($argument: $type),*) -> Result<$output> {
            self.call(Call { $($field: Some($value),)* ..Call::new(Operation::$operation) }, |call| {
                // SAFETY: the caller's promise is passed on.
                let output = unsafe { forward!(@target self.backend, $group).$name($($argument),*) }?;
                $(let $result = output; call.$set = Some($made);)?
                Ok(output)
            })
        }
    )*};
}

// SAFETY: every call is passed on unchanged, or fails with no effect and no claim that work has
// stopped.
unsafe impl<A: Adaptor> Backend for Adapted<A> {
    offer_groups! {
        if |this|
        context_sync: ContextSync = this.backend.context_sync().is_some() && this.profile != HostPlatform::Minimal,
        zeroing: Zeroing = this.backend.zeroing().is_some() && this.profile != HostPlatform::Minimal,
        scatter: Scatter = this.backend.scatter().is_some() && this.profile != HostPlatform::Minimal,
        peer_copies: PeerCopies = this.backend.peer_copies().is_some() && this.profile != HostPlatform::Minimal,
        broadcast: Broadcast = this.backend.broadcast().is_some(),
        reusable_events: ReusableEvents = this.backend.reusable_events().is_some(),
        queues: Queues = this.backend.queues().is_some(),
        modules: Modules = this.backend.modules().is_some(),
        kernels: Kernels = this.backend.kernels().is_some(),
        graphs: Graphs = this.backend.graphs().is_some()
    }

    fn info(&self) -> Info {
        let mut info = self.backend.info();
        self.profile.override_info(&mut info);
        info
    }

    fn is_alive(&self) -> bool {
        let call = Call::new(Operation::IsAlive);
        let _cannot_fail = self.before(&call);
        self.after(&call);
        self.backend.is_alive()
    }

    unsafe fn load_pinned(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.backend.load_pinned(address, bytes) }
    }

    fn has_ended(&self) -> bool {
        self.backend.has_ended()
    }

    fn release_if_abandoned(&self) {
        self.backend.release_if_abandoned();
    }

    unsafe fn leave(&self, previous: usize) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.backend.leave(previous) }
    }

    unsafe fn copy(&self, submission: Submission<'_>, transfer: &Transfer) -> Result<()> {
        let call = Call { transfer: Some(transfer), ..Call::new(Operation::Copy) };
        // SAFETY: the caller's promise is passed on.
        self.submit(call, submission, |submission| unsafe {
            self.backend.copy(submission, transfer)
        })
    }

    forward! { ():
        [] fn enter() -> Switch = Enter {} then switch = |switch| switch;
        [] fn allocate(device: usize, bytes: usize, placement: Placement) -> u64 = Allocate { range: (0, bytes) } then range = |address| (address, bytes);
        [unsafe] fn free(device: usize, address: u64, placement: Placement) -> () = Free { range: (address, 0) };
        [unsafe] fn record(queue: RawQueue, event: &mut RawEvent) -> () = Record { queue: queue, event: *event } then event = |()| *event;
        [unsafe] fn wait(queue: RawQueue, event: RawEvent) -> () = Wait { queue: queue, event: event };
        [unsafe] fn is_complete(event: RawEvent) -> bool = IsComplete { event: event };
        [unsafe] fn block_on(event: RawEvent) -> () = BlockOn { event: event };
        [unsafe] fn destroy_event(event: RawEvent) -> () = DestroyEvent { event: event };
        [unsafe] fn is_idle(queue: RawQueue, timeout: Duration) -> bool = IsIdle { queue: queue };
        [unsafe] fn symbol(module: RawModule, device: usize, name: &CStr) -> Option<Symbol> = Symbol { module: module };
    }
}

impl<A: Adaptor> ContextSync for Adapted<A> {
    forward! { (context_sync): [] fn synchronize() -> () = Synchronize {}; }
}

impl<A: Adaptor> ReusableEvents for Adapted<A> {
    forward! { (reusable_events): [] fn create_event() -> RawEvent = CreateEvent {} then event = |made| made; }
}

impl<A: Adaptor> Queues for Adapted<A> {
    forward! { (queues):
        [] fn create_queue(device: usize) -> RawQueue = CreateQueue {} then queue = |made| made;
        [unsafe] fn destroy_queue(queue: RawQueue) -> () = DestroyQueue { queue: queue };
    }
}

impl<A: Adaptor> Zeroing for Adapted<A> {
    unsafe fn zero(&self, submission: Submission<'_>, address: u64, len: usize) -> Result<()> {
        let call = Call { range: Some((address, len)), ..Call::new(Operation::Zero) };
        let zeroing = self.backend.zeroing().ok_or_else(|| unsupported_error("zeroing"))?;
        // SAFETY: the caller's promise is passed on.
        self.submit(call, submission, |submission| unsafe {
            zeroing.zero(submission, address, len)
        })
    }
}

impl<A: Adaptor> Scatter for Adapted<A> {
    fn scatter_info(&self) -> ScatterInfo {
        let unused =
            ScatterInfo { min_pieces: usize::MAX, max_inline_bytes: 0, reaches_slots: false };
        self.profile
            .get_scatter_info()
            .unwrap_or_else(|| self.backend.scatter().map_or(unused, Scatter::scatter_info))
    }

    forward! { (scatter):
        [] fn load_scatter(device: usize) -> () = LoadScatter {};
    }

    unsafe fn enqueue_scatter(
        &self,
        submission: Submission<'_>,
        piece_count: usize,
        table: Table<'_>,
    ) -> Result<()> {
        let call = Call { table: Some((piece_count, table)), ..Call::new(Operation::Scatter) };
        let scatter = self.backend.scatter().ok_or_else(|| unsupported_error("scatter"))?;
        // SAFETY: the caller's promise is passed on.
        self.submit(call, submission, |submission| unsafe {
            scatter.enqueue_scatter(submission, piece_count, table)
        })
    }
}

impl<A: Adaptor> Broadcast for Adapted<A> {
    forward! { (broadcast):
        [unsafe] fn enqueue_broadcast(submission: Submission<'_>, targets: &[u64], source: &[u8]) -> bool = Broadcast { queue: submission.queue };
    }
}

impl<A: Adaptor> PeerCopies for Adapted<A> {
    forward! { (peer_copies):
        [unsafe] fn copy_peer(submission: Submission<'_>, source: usize, transfer: &Transfer) -> () = CopyPeer { queue: submission.queue, transfer: transfer };
    }
}

impl<A: Adaptor> Modules for Adapted<A> {
    forward! { (modules):
        [] fn load(code: Code<'_>) -> RawModule = Load {} then module = |made| made;
        [unsafe] fn unload(module: RawModule) -> () = Unload { module: module };
    }
}

impl<A: Adaptor> Kernels for Adapted<A> {
    forward! { (kernels):
        [unsafe] fn kernel(module: RawModule, name: &CStr) -> Option<RawKernel> = Kernel { module: module };
        [unsafe] fn launch(submission: Submission<'_>, kernel: RawKernel, config: &LaunchConfig, arguments: &[Argument<'_>]) -> () = Launch { queue: submission.queue };
    }
}

impl<A: Adaptor> Graphs for Adapted<A> {
    fn graph_release_delay(&self) -> Duration {
        self.backend.graphs().map_or(Duration::ZERO, Graphs::graph_release_delay)
    }

    forward! { (graphs):
        [] fn is_any_thread_capturing() -> bool = IsCapturing {};
        [unsafe] fn is_capturing(queue: RawQueue) -> bool = IsCapturing { queue: queue };
        [unsafe] fn keep_with_graph(queue: RawQueue, resource: Box<dyn Send>) -> () = KeepWithGraph { queue: queue };
    }
}
