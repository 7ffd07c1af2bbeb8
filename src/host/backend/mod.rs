//! A back end that needs no driver: real memory, queues on worker threads, closures as kernels.
//!
//! Handles are numbers in tables, so a stale one is an error and never undefined behaviour.

mod memory;
pub(crate) mod module;
mod queue;

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use cudarc::driver::LaunchConfig;
use hashbrown::HashMap;
use parking_lot::{Mutex, RwLock};

use self::memory::{AddressSpace, Region};
use self::module::{Invocation, LoadedModule, Module};
use self::queue::{Fault, Point, Queue};
use crate::backend::*;
use crate::error::{Error, Result, error};
use crate::placement::Placement;
use crate::sync::next_unique_id;

pub(crate) const NAME: &str = "host";

/// Larger writes read their source when they run, as a real driver's do.
const IMMEDIATE_WRITE_BYTES: usize = 4096;
/// A kernel's handle is its module's, with its index in these low bits.
const KERNEL_BITS: u32 = 20;

/// The handle of the context that made an event, and what was last recorded in it.
type OwnedEvent = (usize, Option<Point>);

/// A context's memory, and its fault.
type Peer = (Arc<AddressSpace>, Fault);

/// Events and memory are found from any context, for copies between contexts.
static EVENTS: LazyLock<Mutex<HashMap<usize, OwnedEvent>>> = LazyLock::new(Mutex::default);
static PEERS: LazyLock<Mutex<HashMap<usize, Peer>>> = LazyLock::new(Mutex::default);

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

/// What a driver would keep for a context.
pub(crate) struct Native {
    pub handle: usize,
    devices: usize,
    pub memory: Arc<AddressSpace>,
    queues: RwLock<HashMap<usize, Arc<Queue>>>,
    modules: RwLock<HashMap<usize, Arc<LoadedModule>>>,
    fault: Fault,
    ended: AtomicBool,
}

impl Native {
    pub fn new(devices: usize) -> Self {
        let (handle, memory) = (next_unique_id() as usize, Arc::<AddressSpace>::default());
        let fault = Fault::default();
        PEERS.lock().insert(handle, (memory.clone(), fault.clone()));
        Self {
            handle,
            devices,
            memory,
            queues: RwLock::default(),
            modules: RwLock::default(),
            fault,
            ended: AtomicBool::new(false),
        }
    }

    pub fn is_current(&self) -> bool {
        CURRENT.get() == self.handle
    }

    /// Runs `work` in order on a queue's thread.
    #[cfg(feature = "testing")]
    pub fn enqueue(
        &self,
        queue: RawQueue,
        work: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.queues.read().get(&queue.0).ok_or_else(|| stale_handle_error("queue"))?.defer(work)
    }

    /// Stops all work, and waits until none touches the host's memory.
    pub fn end(&self) {
        // A fault, not a loss: whoever sees it meanwhile must still wait for the work that runs.
        self.fault.get_or_init(|| error!(DeviceFault, "the host context is ending"));
        let queues: Vec<_> = self.queues.read().values().cloned().collect();
        for queue in queues {
            queue.close();
            queue.end().block();
        }
        self.queues.write().clear();
        EVENTS.lock().retain(|_, (owner, _)| *owner != self.handle);
        PEERS.lock().remove(&self.handle);
        let modules = std::mem::take(&mut *self.modules.write());
        self.memory.clear();
        self.ended.store(true, Ordering::Release);
        // Last, because a kernel may hold a handle whose drop comes back to this context.
        drop(modules);
    }
}

pub(crate) struct HostBackend(pub Arc<Native>);

/// Ends the context when the application's last handle goes.
pub(crate) struct Owner(pub Arc<Native>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.end();
    }
}

/// The host's side of a copy, which the library keeps valid until the copy has run.
struct HostPointer(*mut u8);

// SAFETY: see the type's comment.
unsafe impl Send for HostPointer {}

impl HostPointer {
    fn copy_to(self, region: &Region) -> Result<()> {
        // SAFETY: the pointer is valid for the copy's length, and outside the back end's memory.
        region.with(|bytes| unsafe { bytes.as_mut_ptr().copy_from(self.0, bytes.len()) });
        Ok(())
    }

    fn copy_from(self, region: &Region) -> Result<()> {
        // SAFETY: as above.
        region.with(|bytes| unsafe { self.0.copy_from(bytes.as_ptr(), bytes.len()) });
        Ok(())
    }
}

fn stale_handle_error(what: &str) -> Error {
    error!(Driver, "the {what} does not exist in this context")
}

fn scatter(memory: &AddressSpace, piece_count: usize, table: &[u8]) -> Result<()> {
    for piece in table.as_chunks::<{ size_of::<Piece>() }>().0.iter().take(piece_count) {
        let Piece { address, offset, len } = bytemuck::pod_read_unaligned(piece);
        let source = &table[offset as usize..][..len as usize];
        memory.region(address, source.len())?.with(|bytes| bytes.copy_from_slice(source));
    }
    Ok(())
}

impl HostBackend {
    fn get_queue(&self, queue: RawQueue) -> Result<Arc<Queue>> {
        queue::check(&self.0.fault)?;
        self.0.queues.read().get(&queue.0).cloned().ok_or_else(|| stale_handle_error("queue"))
    }

    fn get_module(&self, module: RawModule) -> Result<Arc<LoadedModule>> {
        self.0.modules.read().get(&module.0).cloned().ok_or_else(|| stale_handle_error("module"))
    }

    fn get_point(&self, event: RawEvent) -> Result<Option<Point>> {
        let found = EVENTS.lock().get(&event.0).map(|(_, point)| point.clone());
        found.ok_or_else(|| {
            queue::check(&self.0.fault).err().unwrap_or_else(|| stale_handle_error("event"))
        })
    }

    /// Addresses are looked up when the copy runs, so that an early free is a fault.
    fn enqueue_copy(
        &self,
        queue: RawQueue,
        (source, source_fault): Peer,
        transfer: &Transfer,
    ) -> Result<()> {
        let (queue, memory, len) = (self.get_queue(queue)?, self.0.memory.clone(), transfer.len);
        match (transfer.to, transfer.from) {
            (Endpoint::Device(to, _), Endpoint::Device(from, _)) => {
                queue.submit(move || {
                    // The work that was to fill the source may have been skipped.
                    queue::check(&source_fault)?;
                    memory.region(to, len)?.copy_from(&source.region(from, len)?);
                    Ok(())
                })?;
            }
            (Endpoint::Device(to, _), Endpoint::Host(from)) if len <= IMMEDIATE_WRITE_BYTES => {
                if queue.try_now(|| HostPointer(from).copy_to(&memory.region(to, len)?))?.is_some()
                {
                    // SAFETY: the source is valid during the call.
                    let taken = unsafe { std::slice::from_raw_parts(from, len) }.to_vec();
                    queue.defer(move || {
                        memory.region(to, len)?.with(|bytes| bytes.copy_from_slice(&taken));
                        Ok(())
                    })?;
                }
            }
            (Endpoint::Device(to, _), Endpoint::Host(from)) => {
                let from = HostPointer(from);
                queue.submit(move || from.copy_to(&memory.region(to, len)?))?;
            }
            (Endpoint::Host(to), Endpoint::Device(from, _)) => {
                let to = HostPointer(to);
                queue.submit(move || to.copy_from(&memory.region(from, len)?))?;
            }
            _ => return Err(error!(InvalidArgument, "neither side of the copy is on a device")),
        }
        if transfer.blocking {
            queue.end().block();
        }
        queue::check(&self.0.fault)
            .or_else(|fault| if transfer.blocking { Err(fault) } else { Ok(()) })
    }
}

// SAFETY: copies stay inside checked regions, and a point is reached only after its steps have run.
unsafe impl Backend for HostBackend {
    offer_groups!(context_sync: ContextSync, reusable_events: ReusableEvents, queues: Queues, zeroing: Zeroing, scatter: Scatter, peer_copies: PeerCopies, modules: Modules, kernels: Kernels);

    fn info(&self) -> Info {
        Info {
            handle: self.0.handle,
            alignment: memory::ALIGNMENT,
            immediate_write_bytes: IMMEDIATE_WRITE_BYTES,
            ..Info::new(NAME, self.0.handle as u64, self.0.devices)
        }
    }

    fn is_alive(&self) -> bool {
        !self.has_ended()
    }

    fn has_ended(&self) -> bool {
        self.0.ended.load(Ordering::Acquire)
    }

    fn enter(&self) -> Result<Switch> {
        if self.has_ended() {
            return Err(error!(ContextLost, "the host context has ended"));
        }
        let previous = CURRENT.replace(self.0.handle);
        Ok(if previous == self.0.handle { Switch::None } else { Switch::Restore(previous) })
    }

    unsafe fn leave(&self, previous: usize) {
        CURRENT.set(previous);
    }

    fn allocate(&self, _: usize, bytes: usize, _: Placement) -> Result<u64> {
        self.0.memory.allocate(bytes)
    }

    unsafe fn free(&self, _: usize, address: u64, _: Placement) -> Result<()> {
        self.0.memory.free(address)
    }

    unsafe fn copy(
        &self,
        Submission { queue, .. }: Submission<'_>,
        transfer: &Transfer,
    ) -> Result<()> {
        self.enqueue_copy(queue, (self.0.memory.clone(), self.0.fault.clone()), transfer)
    }

    unsafe fn record(&self, queue: RawQueue, event: &mut RawEvent) -> Result<()> {
        let end = self.get_queue(queue)?.end();
        let mut events = EVENTS.lock();
        let ours = events.get_mut(&event.0).filter(|(owner, _)| *owner == self.0.handle);
        ours.ok_or_else(|| stale_handle_error("event"))?.1 = Some(end);
        Ok(())
    }

    unsafe fn wait(&self, queue: RawQueue, event: RawEvent) -> Result<()> {
        let queue = self.get_queue(queue)?;
        self.get_point(event)?.map_or(Ok(()), |point| queue.wait(point))
    }

    unsafe fn is_complete(&self, event: RawEvent) -> Result<bool> {
        let complete = self.get_point(event)?.is_none_or(|point| point.is_reached());
        queue::check(&self.0.fault).map(|()| complete)
    }

    unsafe fn block_on(&self, event: RawEvent) -> Result<()> {
        self.get_point(event)?.inspect(Point::block);
        queue::check(&self.0.fault)
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        let destroyed = EVENTS.lock().remove(&event.0);
        destroyed.map(drop).ok_or_else(|| stale_handle_error("event"))
    }

    unsafe fn is_idle(&self, queue: RawQueue, _: Duration) -> Result<bool> {
        Ok(self.get_queue(queue)?.end().is_reached())
    }

    unsafe fn load_pinned(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.0
            .memory
            .region(address, bytes.len())
            .map(|region| region.with(|value| bytes.copy_from_slice(value)))
    }

    unsafe fn symbol(
        &self,
        module: RawModule,
        device: usize,
        name: &CStr,
    ) -> Result<Option<Symbol>> {
        Ok(self.get_module(module)?.symbol(device, &name.to_string_lossy()))
    }
}

impl ContextSync for HostBackend {
    fn synchronize(&self) -> Result<()> {
        let ends: Vec<_> = self.0.queues.read().values().map(Queue::end).collect();
        ends.iter().for_each(Point::block);
        queue::check(&self.0.fault)
    }
}

impl ReusableEvents for HostBackend {
    fn create_event(&self) -> Result<RawEvent> {
        let event = next_unique_id() as usize;
        EVENTS.lock().insert(event, (self.0.handle, None));
        Ok(RawEvent(event))
    }
}

impl Queues for HostBackend {
    fn create_queue(&self, device: usize) -> Result<RawQueue> {
        let handle = next_unique_id() as usize;
        self.0.queues.write().insert(handle, Queue::new(device, self.0.fault.clone()));
        Ok(RawQueue(handle))
    }

    unsafe fn destroy_queue(&self, queue: RawQueue) -> Result<()> {
        let queue =
            self.0.queues.write().remove(&queue.0).ok_or_else(|| stale_handle_error("queue"))?;
        queue.close();
        Ok(())
    }
}

impl Zeroing for HostBackend {
    unsafe fn zero(
        &self,
        Submission { queue, .. }: Submission<'_>,
        address: u64,
        len: usize,
    ) -> Result<()> {
        let memory = self.0.memory.clone();
        // Reading a fresh page costs no memory, and writing it would.
        let clear = |page: &mut [u8]| {
            if page != &[0; 4096][..page.len()] {
                page.fill(0);
            }
        };
        self.get_queue(queue)?.submit(move || {
            memory.region(address, len)?.with(|bytes| bytes.chunks_mut(4096).for_each(clear));
            Ok(())
        })
    }
}

impl Scatter for HostBackend {
    fn scatter_info(&self) -> ScatterInfo {
        ScatterInfo { min_pieces: 2, max_inline_bytes: usize::MAX, reaches_slots: true }
    }

    unsafe fn enqueue_scatter(
        &self,
        Submission { queue, .. }: Submission<'_>,
        piece_count: usize,
        table: Table<'_>,
    ) -> Result<()> {
        let (queue, memory) = (self.get_queue(queue)?, self.0.memory.clone());
        match table {
            Table::Inline(table)
                if queue.try_now(|| scatter(&memory, piece_count, table))?.is_none() =>
            {
                Ok(())
            }
            Table::Inline(table) => {
                let table = table.to_vec();
                queue.defer(move || scatter(&memory, piece_count, &table))
            }
            Table::Device(address) => queue.submit(move || {
                let last = memory.region(
                    address + ((piece_count - 1) * size_of::<Piece>()) as u64,
                    size_of::<Piece>(),
                )?;
                let last: Piece = last.with(|bytes| bytemuck::pod_read_unaligned(bytes));
                scatter(
                    &memory,
                    piece_count,
                    &memory
                        .region(address, (last.offset + last.len) as usize)?
                        .with(|bytes| bytes.to_vec()),
                )
            }),
        }
    }
}

impl PeerCopies for HostBackend {
    unsafe fn copy_peer(
        &self,
        Submission { queue, .. }: Submission<'_>,
        source: usize,
        transfer: &Transfer,
    ) -> Result<()> {
        let source =
            PEERS.lock().get(&source).cloned().ok_or_else(|| stale_handle_error("peer"))?;
        self.enqueue_copy(queue, source, transfer)
    }
}

impl Modules for HostBackend {
    fn load(&self, code: Code<'_>) -> Result<RawModule> {
        let module = match code {
            Code::Object(object) => object.downcast_ref::<Module>(),
            Code::Bytes(_) => None,
        };
        let module = module
            .ok_or_else(|| error!(Unsupported, "a host context loads only a host::Module"))?;
        let loaded = LoadedModule::new(module, &self.0.memory, self.0.devices)?;
        let handle = next_unique_id() as usize;
        self.0.modules.write().insert(handle, Arc::new(loaded));
        Ok(RawModule(handle))
    }

    unsafe fn unload(&self, module: RawModule) -> Result<()> {
        let loaded =
            self.0.modules.write().remove(&module.0).ok_or_else(|| stale_handle_error("module"))?;
        loaded.bases.iter().try_for_each(|&base| self.0.memory.free(base))
    }
}

impl Kernels for HostBackend {
    unsafe fn kernel(&self, module: RawModule, name: &CStr) -> Result<Option<RawKernel>> {
        let loaded = self.get_module(module)?;
        let index = loaded
            .kernels
            .iter()
            .take(1 << KERNEL_BITS)
            .position(|(each, _)| each.as_bytes() == name.to_bytes());
        Ok(index.map(|index| RawKernel(module.0 << KERNEL_BITS | index)))
    }

    unsafe fn launch(
        &self,
        Submission { queue, .. }: Submission<'_>,
        kernel: RawKernel,
        config: &LaunchConfig,
        arguments: &[Argument<'_>],
    ) -> Result<()> {
        let (queue, module) =
            (self.get_queue(queue)?, self.get_module(RawModule(kernel.0 >> KERNEL_BITS))?);
        let (_, body) = module
            .kernels
            .get(kernel.0 % (1 << KERNEL_BITS))
            .ok_or_else(|| stale_handle_error("kernel"))?;
        let body = body.clone();
        let invocation =
            Invocation::new(module, self.0.memory.clone(), queue.device, *config, arguments);
        queue.defer(move || body(&invocation))
    }
}
