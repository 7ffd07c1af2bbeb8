//! An OpenCL driver with Intel's unified shared memory behind [`Backend`].

#![allow(clippy::undocumented_unsafe_blocks, reason = "the promises of the traits' callers")]

pub(crate) mod api;
mod constants;
pub(crate) mod context_api;
pub(crate) mod deferred_release;
pub(crate) mod kernel;
pub(crate) mod locator;
pub(crate) mod native;
mod on_cpu;
mod polling;
pub(crate) mod program;
mod scatter;
#[cfg(test)]
mod tests;

use std::ffi::CStr;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::LaunchConfig;
use opencl_sys::*;

use self::api::{Events, Id, NO_EVENTS, call, create};
use self::constants::Constants;
use self::context_api::{ContextApi, has_memory};
use self::kernel::Kernel;
use self::native::Native;
use self::program::{Program, Recipe};
use self::scatter::ScatterKernel;
use crate::backend::*;
use crate::error::{Result, error};
use crate::placement::Placement;

pub(crate) const NAME: &str = "opencl";

/// The size of `long16`, which is the most that the extension lets an allocation ask for.
const ALIGNMENT: usize = 128;

/// Code for [`Modules::load`] with more than its bytes: a [`Recipe`] that owns its parts.
#[derive(Clone, Debug, Default)]
pub(crate) struct Build {
    pub code: Vec<u8>,
    pub options: String,
    pub symbols: Vec<String>,
}

/// The application's live programs, for [`Modules::load`].
pub(crate) struct AdoptedPrograms(pub Vec<Id>);

pub(crate) struct OpenClBackend {
    native: Arc<Native>,
    calls: Arc<ContextApi>,
    uses_host_functions: bool,
    constants: Constants,
}

impl OpenClBackend {
    pub fn new(native: &Arc<Native>) -> Self {
        let (calls, uses_host_functions) = (native.calls.clone(), native.calls.runs_host_functions);
        Self { native: native.clone(), calls, uses_host_functions, constants: Constants::new() }
    }

    /// Takes the paths of a device that is not a CPU.
    #[cfg(feature = "testing")]
    pub fn without_host_functions(self) -> Self {
        Self { uses_host_functions: false, ..self }
    }

    /// Runs `command` with a submission's queue, wait list and event.
    ///
    /// # Safety
    /// The queue is live, and `command` enqueues one command on it with those events.
    #[inline]
    unsafe fn enqueue(
        &self,
        Submission { queue, wait_list, event }: Submission<'_>,
        command: impl FnOnce(Id, Events) -> Result<()>,
    ) -> Result<()> {
        let mut end = Id::NULL;
        let events = (
            wait_list.len() as cl_uint,
            if wait_list.is_empty() { null() } else { wait_list.as_ptr().cast() },
            if event.is_some() { &raw mut end } else { null_mut() },
        );
        command(Id(queue.0), events)?;
        if let Some(event) = event {
            *event = unsafe { self.submit(queue, end) }?;
        }
        Ok(())
    }

    /// Takes over a new event of the queue. Another queue's wait and a poll both need it flushed.
    unsafe fn submit(&self, queue: RawQueue, end: Id) -> Result<RawEvent> {
        // SAFETY: the caller passes a live queue, and its own reference to the event.
        unsafe { self.flush(queue).inspect_err(|_| _ = (self.calls.api.clReleaseEvent)(end))? };
        self.native.objects.lock().events.insert(end);
        Ok(RawEvent(end.0))
    }

    /// Starts what was just enqueued. That cannot be undone, so a failure is final.
    unsafe fn flush(&self, queue: RawQueue) -> Result<()> {
        // SAFETY: the caller passes a live queue.
        unsafe { call!(self.calls.api, clFlush(Id(queue.0))) }
            .map_err(|cause| error!(DeviceFault, "enqueued work cannot be started: {cause}"))
    }
}

fn address(endpoint: Endpoint) -> u64 {
    match endpoint {
        Endpoint::Host(pointer) => pointer as u64,
        Endpoint::Device(address, _) => address,
    }
}

// SAFETY: each method is the OpenCL call of the same meaning. A copy may use its host side until it
// ends, and `info` claims no more.
unsafe impl Backend for OpenClBackend {
    offer_groups!(queues: Queues, zeroing: Zeroing, scatter: Scatter, modules: Modules, kernels: Kernels);

    fn info(&self) -> Info {
        Info {
            handle: self.calls.context.0,
            alignment: ALIGNMENT,
            copies_take_events: true,
            ..Info::new(NAME, self.native.identity, self.calls.devices.len())
        }
    }

    fn is_alive(&self) -> bool {
        self.native.is_alive()
    }

    fn has_ended(&self) -> bool {
        self.native.is_released()
    }

    fn release_if_abandoned(&self) {
        self.native.end_if_abandoned();
    }

    fn enter(&self) -> Result<Switch> {
        match self.is_alive() {
            true => Ok(Switch::None),
            false => Err(error!(ContextLost, "the OpenCL context has been released")),
        }
    }

    fn allocate(&self, device: usize, bytes: usize, placement: Placement) -> Result<u64> {
        let (ContextApi { usm, context, .. }, device) = (&*self.calls, self.calls.devices[device]);
        let (context, alignment) = (*context, ALIGNMENT as cl_uint);
        if !unsafe { has_memory(&self.calls.api, device, placement) }? {
            return Err(error!(
                Unsupported,
                "the OpenCL device has no memory for Placement::{placement:?}"
            ));
        }
        let address = unsafe {
            match placement {
                Placement::Device => {
                    create!(usm, clDeviceMemAllocINTEL(context, device, null(), bytes, alignment))
                }
                Placement::Shared => {
                    create!(usm, clSharedMemAllocINTEL(context, device, null(), bytes, alignment))
                }
                Placement::PinnedHost => {
                    create!(usm, clHostMemAllocINTEL(context, null(), bytes, alignment))
                }
            }
        }?;
        if address == 0 {
            return Err(error!(OutOfMemory, "the OpenCL driver has no room for {bytes} bytes"));
        }
        self.native.objects.lock().allocations.insert(address);
        Ok(address)
    }

    unsafe fn free(&self, _: usize, address: u64, _: Placement) -> Result<()> {
        self.native.release_object(
            |objects| &mut objects.allocations,
            address,
            || unsafe { call!(self.calls.usm, clMemFreeINTEL(self.calls.context, address)) },
        )
    }

    unsafe fn copy(&self, submission: Submission<'_>, transfer: &Transfer) -> Result<()> {
        let Transfer { to, from, len, blocking } = *transfer;
        if let Endpoint::Device(to, _) = to {
            self.constants.check(std::iter::once(to))?;
        }
        let (to, from) = (address(to), address(from));
        unsafe {
            self.enqueue(submission, |queue, events @ (count, list, end)| {
                if self.uses_host_functions && !blocking && len <= on_cpu::MAX_COPY_BYTES {
                    return on_cpu::copy(&self.calls, queue, to, from, len, events);
                }
                let blocking = blocking.into();
                call!(
                    self.calls.usm,
                    clEnqueueMemcpyINTEL(queue, blocking, to, from, len, count, list, end)
                )
            })
        }
    }

    unsafe fn record(&self, queue: RawQueue, event: &mut RawEvent) -> Result<()> {
        let (api, mut end) = (&self.calls.api, Id::NULL);
        unsafe {
            // A marker is the cheaper, but an out-of-order queue would need a barrier next anyway.
            match self.calls.is_in_order(Id(queue.0))? {
                true => call!(api, clEnqueueMarkerWithWaitList(Id(queue.0), 0, null(), &mut end))?,
                false => {
                    call!(api, clEnqueueBarrierWithWaitList(Id(queue.0), 0, null(), &mut end))?
                }
            }
            self.submit(queue, end).map(|submitted| *event = submitted)
        }
    }

    unsafe fn is_idle(&self, queue: RawQueue, timeout: Duration) -> Result<bool> {
        if timeout.is_zero() {
            return Ok(false);
        }
        let (deadline, mut end) = (Instant::now() + timeout, RawEvent::NONE);
        unsafe {
            // Not `record`, whose barrier would hold back the later work of an out-of-order queue.
            self.enqueue(
                Submission { event: Some(&mut end), ..queue.into() },
                |queue, (count, list, end)| {
                    call!(self.calls.api, clEnqueueMarkerWithWaitList(queue, count, list, end))
                },
            )?;
            let is_idle =
                polling::ends_by(deadline, std::thread::yield_now, || self.is_complete(end));
            self.destroy_event(end).and(is_idle)
        }
    }

    unsafe fn wait(&self, queue: RawQueue, event: RawEvent) -> Result<()> {
        let (api, queue, event) = (&self.calls.api, Id(queue.0), Id(event.0));
        unsafe {
            let is_own = queue == api::value(api.clGetEventInfo, event, CL_EVENT_COMMAND_QUEUE)?;
            if self.calls.is_in_order(queue)? {
                return match is_own {
                    true => Ok(()),
                    false => call!(api, clEnqueueMarkerWithWaitList(queue, 1, &event, null_mut())),
                };
            }
            let command = api::value(api.clGetEventInfo, event, CL_EVENT_COMMAND_TYPE);
            if is_own && command == Ok(CL_COMMAND_BARRIER) {
                return Ok(());
            }
            // On PoCL a barrier with a list replaces the one before it. A marker waits for both.
            let mut both = Id::NULL;
            call!(api, clEnqueueMarkerWithWaitList(queue, 1, &event, &mut both))?;
            let held = call!(api, clEnqueueBarrierWithWaitList(queue, 1, &both, null_mut()));
            (api.clReleaseEvent)(both);
            held
        }
    }

    unsafe fn is_complete(&self, event: RawEvent) -> Result<bool> {
        let query = self.calls.api.clGetEventInfo;
        match unsafe { api::value(query, Id(event.0), CL_EVENT_COMMAND_EXECUTION_STATUS)? } {
            status @ ..CL_COMPLETE => {
                Err(error!(DeviceFault, "work on the device ended with OpenCL error {status}")
                    .with_driver_code(status.into()))
            }
            status => Ok(status == CL_COMPLETE),
        }
    }

    unsafe fn block_on(&self, event: RawEvent) -> Result<()> {
        if self.calls.is_cpu && polling::ends_soon(|| unsafe { self.is_complete(event) })? {
            return Ok(());
        }
        unsafe { call!(self.calls.api, clWaitForEvents(1, &Id(event.0))) }
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        self.native.release_object(
            |objects| &mut objects.events,
            Id(event.0),
            || unsafe { call!(self.calls.api, clReleaseEvent(Id(event.0))) },
        )
    }

    unsafe fn symbol(
        &self,
        module: RawModule,
        device: usize,
        name: &CStr,
    ) -> Result<Option<Symbol>> {
        let program = self.native.program(module)?;
        let symbol = program.symbol(device, name)?;
        if let Some(symbol) = symbol.filter(|_| self.calls.is_cpu) {
            self.constants.notice(symbol, &program.writable_page);
        }
        Ok(symbol)
    }
}

impl Queues for OpenClBackend {
    fn create_queue(&self, device: usize) -> Result<RawQueue> {
        let queue = self.calls.create_queue(device, 0)?;
        self.native.objects.lock().queues.insert(queue);
        Ok(RawQueue(queue.0))
    }

    unsafe fn destroy_queue(&self, queue: RawQueue) -> Result<()> {
        self.native.release_object(
            |objects| &mut objects.queues,
            Id(queue.0),
            || unsafe { call!(self.calls.api, clReleaseCommandQueue(Id(queue.0))) },
        )
    }
}

impl Zeroing for OpenClBackend {
    unsafe fn zero(&self, submission: Submission<'_>, address: u64, len: usize) -> Result<()> {
        static ZEROS: [u8; ALIGNMENT] = [0; ALIGNMENT];
        // A driver may fill one pattern at a time, so take the longest that fits.
        let pattern = 1 << (address as usize | len | ALIGNMENT).trailing_zeros();
        let (usm, zeros) = (&self.calls.usm, ZEROS.as_ptr());
        unsafe {
            self.enqueue(submission, |queue, (count, list, end)| {
                call!(
                    usm,
                    clEnqueueMemFillINTEL(queue, address, zeros, pattern, len, count, list, end)
                )
            })
        }
    }
}

impl Scatter for OpenClBackend {
    fn scatter_info(&self) -> ScatterInfo {
        if self.uses_host_functions { on_cpu::SCATTER } else { scatter::INFO }
    }

    fn load_scatter(&self, _: usize) -> Result<()> {
        if !self.uses_host_functions && self.native.objects.lock().scatter.is_none() {
            let scatter = Arc::new(ScatterKernel::build(&self.calls)?);
            self.native.objects.lock().scatter.get_or_insert(scatter);
        }
        Ok(())
    }

    unsafe fn enqueue_scatter(
        &self,
        submission: Submission<'_>,
        piece_count: usize,
        table: Table<'_>,
    ) -> Result<()> {
        match table {
            Table::Inline(table) => {
                let entries: &[Piece] =
                    bytemuck::cast_slice(&table[..piece_count * size_of::<Piece>()]);
                self.constants.check(entries.iter().map(|piece| piece.address))?;
                unsafe {
                    self.enqueue(submission, |queue, events| {
                        on_cpu::scatter(&self.calls, queue, piece_count, table, events)
                    })
                }
            }
            Table::Device(table) => {
                let scatter = self.native.objects.lock().scatter.clone();
                let scatter = scatter
                    .ok_or_else(|| error!(Unsupported, "the scatter kernel is not loaded"))?;
                unsafe {
                    self.enqueue(submission, |queue, events| {
                        scatter.launch(queue, piece_count, table, events)
                    })
                }
            }
        }
    }
}

impl Modules for OpenClBackend {
    fn load(&self, code: Code<'_>) -> Result<RawModule> {
        let calls = &self.calls;
        let program = match code {
            Code::Bytes(code) => Program::build(calls, Recipe { code, options: "", symbols: None }),
            Code::Object(object) => match (object.downcast_ref(), object.downcast_ref()) {
                (Some(Build { code, options, symbols }), _) => {
                    Program::build(calls, Recipe { code, options, symbols: Some(symbols) })
                }
                // SAFETY: only `adopt_opencl` makes one, on its caller's promise.
                (_, Some(AdoptedPrograms(programs))) => unsafe { Program::adopt(calls, programs) },
                _ => Err(error!(Unsupported, "an OpenCL context loads OpenCL C and SPIR-V")),
            },
        }?;
        let key = program.handles[0];
        match self.native.objects.lock().programs.entry(key) {
            hashbrown::hash_map::Entry::Vacant(entry) => entry.insert(Arc::new(program)),
            _ => return Err(error!(Duplicate, "the program has been adopted already")),
        };
        Ok(RawModule(key.0))
    }

    unsafe fn unload(&self, module: RawModule) -> Result<()> {
        let program = self.native.objects.lock().programs.remove(&Id(module.0));
        drop(program);
        Ok(())
    }
}

impl Kernels for OpenClBackend {
    unsafe fn kernel(&self, module: RawModule, name: &CStr) -> Result<Option<RawKernel>> {
        let kernel = self.native.program(module)?.kernel(name)?;
        Ok(kernel.map(|kernel| RawKernel(Arc::as_ptr(&kernel) as usize)))
    }

    unsafe fn launch(
        &self,
        Submission { queue, .. }: Submission<'_>,
        kernel: RawKernel,
        config: &LaunchConfig,
        arguments: &[Argument<'_>],
    ) -> Result<()> {
        unsafe {
            (*(kernel.0 as *const Kernel)).launch(Id(queue.0), config, arguments, NO_EVENTS)?;
            self.flush(queue)
        }
    }
}
