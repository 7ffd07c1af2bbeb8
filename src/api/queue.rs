//! The methods of a [`Queue`].

use smallvec::SmallVec;

use super::batch::{ReadBatch, WriteBatch};
use super::event::Dependencies;
use super::global::{AnyGlobal, Global};
use crate::backend::{Endpoint, RawQueue};
use crate::context::{Context, Event, Queue};
use crate::copy::Source;
use crate::error::{Error, Result};
use crate::queue::{CommandEncoder, PooledEvent};
use crate::registry::GlobalRecord;
use crate::transfer::{self, Direction, ExclusiveUse, Located, Span, Target, TransferScope};

impl std::fmt::Debug for Queue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Queue")
            .field("id", &self.queue_state().number)
            .field("device", &self.device())
            .finish()
    }
}

impl Queue {
    /// The queue's context.
    #[inline]
    pub fn context(&self) -> &Context {
        self.get_context()
    }

    /// The index of the queue's device in its context.
    #[inline]
    pub fn device(&self) -> usize {
        self.native().device
    }

    /// The native handle. A pooled queue's is valid until this handle is dropped or teardown.
    #[inline]
    pub fn raw(&self) -> RawQueue {
        self.native().raw
    }

    /// Makes later work on this queue wait for the events, which are of the same context.
    /// It returns the queue, to be passed to a copy or a launch.
    pub fn after<'e>(&self, events: impl IntoIterator<Item = &'e Event>) -> Result<&Self> {
        let events: SmallVec<_, 4> = events.into_iter().collect();
        self.run(|_, encoder| events.iter().try_for_each(|event| event.order_before(encoder)))
            .map(|()| self)
    }

    /// Returns an event that completes when the work now on the queue has ended.
    pub fn record(&self) -> Result<Event> {
        let event =
            self.run(|_, encoder| (!encoder.is_capturing()).then(|| encoder.submit()).transpose())?;
        Ok(Event::new(self, event))
    }

    /// Blocks until the work now on the queue has ended.
    pub fn synchronize(&self) -> Result<()> {
        self.run_blocking(|_, encoder| {
            encoder.refuse_capture("waiting for the queue")?;
            encoder.submit_and_wait()?;
            encoder.queues().poll(encoder.driver())
        })
    }

    /// Starts a batch of writes. It takes the cheapest way for its size and shape: neighbours
    /// become one copy, and scattered small writes one kernel.
    ///
    /// ```
    /// # use device_global::{device_global, host};
    /// device_global! { static STEP: u32; static WEIGHTS: [f32; 8]; }
    /// # let context = host::attach(&host::NativeContext::new(1))?;
    /// # let queue = context.create_queue(0)?;
    /// queue.writes().write(&STEP, &7).write_at(&WEIGHTS, 2, &[0.5, 0.25]).submit()?;
    ///
    /// let (mut step, mut weight) = (0, [0.0]);
    /// queue.reads().read(&STEP, &mut step).read_at(&WEIGHTS, 3, &mut weight).wait()?;
    /// assert_eq!((step, weight), (7, [0.25]));
    /// # Ok::<(), device_global::Error>(())
    /// ```
    #[inline]
    #[must_use = "nothing is written until `submit`"]
    pub fn writes(&self) -> WriteBatch<'_> {
        WriteBatch::new(self, None)
    }

    /// Starts a batch of reads. Globals that lie close together are fetched by one copy.
    #[inline]
    #[must_use = "nothing is read until `wait`"]
    pub fn reads(&self) -> ReadBatch<'_> {
        ReadBatch::new(self, None)
    }

    /// Runs `work` as one step for these globals: what it enqueues on this queue is atomic against
    /// every other exclusive use of any of them, and against plain copies, on all threads and queues.
    ///
    /// The device waits by events. The host waits only while another thread enqueues its own
    /// section, so read back with [`read_async`](Global::read_async) and wait outside. Inside,
    /// copies must be of these globals and on this queue. Nesting and graph capture are refused. An
    /// error or a panic in `work` still releases the globals.
    ///
    /// ```standalone_crate
    /// # use device_global::{device_global, host};
    /// device_global! { static GAIN: f32; static OFFSET: f32; }
    /// # let context = host::attach(&host::NativeContext::new(1))?;
    /// # let queue = context.create_queue(0)?;
    /// queue.exclusive(&[&GAIN, &OFFSET], || {
    ///     queue.writes().write(&GAIN, &2.0).write(&OFFSET, &0.5).submit()
    ///     // and launch the kernel that reads them
    /// })?;
    /// # Ok::<(), device_global::Error>(())
    /// ```
    pub fn exclusive<R, E: From<Error>>(
        &self,
        globals: &[&dyn AnyGlobal],
        work: impl FnOnce() -> Result<R, E>,
    ) -> Result<R, E> {
        let mut section = self.begin_exclusive_use(globals.iter().map(|global| global.target()))?;
        let (result, ended) = (work(), section.end());
        let value = result?;
        ended.map_err(|error| self.annotate(error))?;
        Ok(value)
    }

    pub(crate) fn begin_exclusive_use<'t>(
        &self,
        globals: impl Iterator<Item = &'t Target>,
    ) -> Result<ExclusiveUse<'_>> {
        let begin = |spans: &[Span<'_>]| {
            let call = self.state().driver.begin_current_call()?;
            let hazards = {
                let (encoder, mut located) =
                    (&mut self.create_encoder(call.driver())?, Located::<8>::default());
                encoder.refuse_capture("exclusive use")?;
                self.transfer_scope().locate(encoder, spans.iter().copied(), &mut located)?;
                located.hazards
            };
            // SAFETY: the queue is registered while it is borrowed, and has been checked and ordered.
            unsafe {
                ExclusiveUse::begin(call, (&self.state().queues, self.queue_state()), &hazards)
            }
        };
        let spans = ExclusiveUse::check_not_nested()
            .and_then(|()| globals.map(Target::whole_span).collect::<Result<SmallVec<_, 8>>>());
        spans
            .and_then(|spans| self.context().retry_out_of_memory(|| begin(&spans)))
            .map_err(|error| self.annotate(error))
    }

    /// Returns the [address](Global::address) of the global that [`Context::find`] would.
    #[inline]
    pub fn resolve(&self, name: &str) -> Result<u64> {
        let declarations = &self.state().instances.declarations;
        let warm = declarations.with_name(name, |record| self.find_ready_address(record))?;
        warm.flatten().unwrap_or_else(|| self.resolve_cold(|| self.context().find(name)))
    }

    /// Returns the [address](Global::address) of the global that
    /// [`Registry::find_by_address`](crate::Registry::find_by_address) would.
    #[inline]
    pub fn resolve_host_address<T: ?Sized>(&self, host_address: *const T) -> Result<u64> {
        let declarations = &self.state().instances.declarations;
        let warm = declarations
            .with_address(host_address.addr(), |record| self.find_ready_address(record))?;
        warm.flatten().unwrap_or_else(|| {
            self.resolve_cold(|| self.context().registry().find_by_address(host_address))
        })
    }

    #[cold]
    fn resolve_cold(&self, find: impl FnOnce() -> Result<Global>) -> Result<u64> {
        self.context().scope(|| self.locate_address(find()?.target()))?
    }

    /// Returns the address of an instance that is initialised. It writes to no memory.
    #[inline(always)]
    pub(crate) fn find_ready_address(&self, record: &GlobalRecord) -> Option<Result<u64>> {
        let state = self.state();
        let instance = state.instances.find_ready(self.device(), record);
        let address = instance.filter(|_| !record.is_constant)?.address;
        Some(
            state
                .driver
                .check_usable()
                .map(|()| address)
                .map_err(|error| record.annotate(self.annotate(error))),
        )
    }

    #[cold]
    pub(super) fn locate_address(&self, target: &Target) -> Result<u64> {
        let span = target.addressable_span()?;
        self.run(|scope, encoder| Ok(scope.locate_one(encoder, span)?.0.address()))
            .map_err(|error| span.record.annotate(error))
    }

    /// Like `run`, for a call that is documented to block.
    #[inline(always)]
    pub(super) fn run_blocking(
        &self,
        work: impl FnMut(TransferScope<'_>, &mut CommandEncoder<'_>) -> Result<()>,
    ) -> Result<()> {
        self.run(work).map(|()| self.context().finish_blocking_call())
    }

    /// Runs a copy of `span` that does not block.
    #[inline(always)]
    pub(crate) fn enqueue_copy(
        &self,
        span: Span<'_>,
        copy: impl FnMut(TransferScope<'_>, &mut CommandEncoder<'_>) -> Result<Option<PooledEvent>>,
    ) -> Result<Event> {
        self.run(copy)
            .map(|event| Event::new(self, event))
            .map_err(|error| span.record.annotate(error))
    }

    pub(crate) fn write_span(&self, span: Span<'_>, source: Source<'_>) -> Result<Event> {
        self.enqueue_copy(span, |scope, encoder| transfer::write(scope, encoder, span, source))
    }

    pub(crate) fn write_span_blocking(&self, span: Span<'_>, bytes: &[u8]) -> Result<()> {
        self.run_blocking(|scope, encoder| transfer::write_blocking(scope, encoder, span, bytes))
            .map_err(|error| span.record.annotate(error))
    }

    pub(crate) fn read_span(&self, span: Span<'_>, bytes: &mut [u8]) -> Result<()> {
        self.read_spans(Dependencies::default(), &[span], &mut [bytes])
            .map_err(|error| span.record.annotate(error))
    }

    /// # Safety
    /// `other` is outside `span`, and is valid for its length until the event completes.
    pub(crate) unsafe fn copy_with_memory(
        &self,
        span: Span<'_>,
        direction: Direction,
        other: Endpoint,
    ) -> Result<Event> {
        // SAFETY: the caller's promise.
        self.enqueue_copy(span, |scope, encoder| unsafe {
            transfer::copy_with_memory(scope, encoder, span, (direction, other))
        })
    }

    /// # Safety
    /// As for `transfer::copy_spans_with_memory`.
    #[inline]
    pub(crate) unsafe fn copy_spans_with_memory(
        &self,
        dependencies: Dependencies<'_>,
        copies: &[(Span<'_>, Endpoint)],
        direction: Direction,
        needs_event: bool,
    ) -> Result<Option<PooledEvent>> {
        let event = self.run(|scope, encoder| {
            dependencies.select_ordering(encoder)?;
            let wait = &|encoder: &mut CommandEncoder<'_>| dependencies.order_before(encoder);
            // SAFETY: the caller's promise.
            unsafe {
                transfer::copy_spans_with_memory(
                    scope,
                    encoder,
                    wait,
                    (copies, direction),
                    needs_event,
                )
            }
        });
        event.map_err(
            |error| if let [(span, _)] = copies { span.record.annotate(error) } else { error },
        )
    }

    /// # Safety
    /// The destinations are valid and unused until the event is complete.
    pub(crate) unsafe fn enqueue_reads(
        &self,
        dependencies: Dependencies<'_>,
        spans: &[Span<'_>],
        destinations: &mut [&mut [u8]],
    ) -> Result<Event> {
        let endpoints = destinations.iter_mut().map(|bytes| Endpoint::Host(bytes.as_mut_ptr()));
        let copies: Vec<_> = spans.iter().copied().zip(endpoints).collect();
        // SAFETY: the caller's promise.
        let event =
            unsafe { self.copy_spans_with_memory(dependencies, &copies, Direction::Read, true) };
        event.map(|event| Event::new(self, event))
    }

    pub(crate) fn copy_span(&self, from: Span<'_>, to: Span<'_>) -> Result<Event> {
        self.enqueue_copy(to, |scope, encoder| transfer::copy_within(scope, encoder, from, to))
    }

    pub(crate) fn write_spans(
        &self,
        dependencies: Dependencies<'_>,
        writes: &[transfer::Write<'_>],
    ) -> Result<Event> {
        let event = self.run(|scope, encoder| {
            dependencies.select_ordering(encoder)?;
            transfer::write_batch(
                scope,
                encoder,
                &|encoder| dependencies.order_before(encoder),
                writes,
            )
        });
        event.map(|event| Event::new(self, event))
    }

    pub(crate) fn read_spans(
        &self,
        dependencies: Dependencies<'_>,
        spans: &[Span<'_>],
        destinations: &mut [&mut [u8]],
    ) -> Result<()> {
        self.run_blocking(|scope, encoder| {
            dependencies.select_ordering(encoder)?;
            let wait = &|encoder: &mut CommandEncoder<'_>| dependencies.order_before(encoder);
            transfer::read_batch(scope, encoder, wait, spans, destinations)
        })
    }
}
