//! A table of C callbacks behind [`Backend`].

use std::ffi::{CStr, c_void};
use std::ptr::{null, null_mut};
use std::time::Duration;

use smallvec::SmallVec;

use super::boundary::callback;
use super::context::attach;
use super::handles::{dg_context, dg_registry};
use super::launch::{DG_ARGUMENT_ADDRESS, DG_ARGUMENT_VALUE, dg_argument, dg_launch_config};
use super::pointers::{self, Opaque};
use super::registry::{
    DG_PLACEMENT_DEVICE, DG_PLACEMENT_PINNED_HOST, DG_PLACEMENT_SHARED, dg_placement,
};
use super::status::dg_status;
use super::table::*;
use crate::backend::*;
use crate::error::error;
use crate::sync::next_unique_id;
use crate::{ContextBuilder, ErrorKind, LaunchConfig, Placement, Result, limits};

const _: () = assert!(size_of::<dg_piece>() == size_of::<Piece>());

/// Attaches a native context on a back end of the caller's own. The table is copied.
///
/// The library does not keep that context alive. Its destructor calls `dg_context_teardown`, and
/// `dg_context_forget` if that fails. No callback is made afterwards, but for the end of a lease
/// that outlived teardown.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_backend_attach(
    registry: *const dg_registry,
    backend: *const dg_backend,
    context: *mut *mut dg_context,
) -> dg_status {
    unsafe { attach(registry, context, || Ok(ContextBuilder::new(Embedder::new(backend)?))) }
}

struct Embedder {
    table: dg_backend,
    name: &'static str,
    identity: u64,
}

// SAFETY: the header says that callbacks run on many threads at once.
unsafe impl Send for Embedder {}
// SAFETY: as above.
unsafe impl Sync for Embedder {}

/// Keeps each name once, for good: reports outlive the plugin that the text came from.
fn intern(name: &str) -> &'static str {
    static NAMES: parking_lot::Mutex<Vec<&str>> = parking_lot::Mutex::new(Vec::new());
    let mut names = NAMES.lock();
    names.iter().copied().find(|known| *known == name).unwrap_or_else(|| {
        let kept: &str = String::leak(name.to_owned());
        names.push(kept);
        kept
    })
}

impl Embedder {
    pub unsafe fn new(table: *const dg_backend) -> Result<Self> {
        let required = std::mem::offset_of!(dg_backend, enter);
        let table = unsafe { pointers::sized(table, 0, required, "backend")? };
        let name = unsafe { pointers::text(table.name, "name")? };
        limits::check_name(name)?;
        if ["cuda", "host", "opencl"].contains(&name) {
            return Err(error!(InvalidArgument, "{name:?} is the name of a built-in back end"));
        }
        let flags = DG_BACKEND_HOST_COPIES_BLOCK | DG_BACKEND_SCATTER_REACHES_SLOTS;
        pointers::check_flags(table.flags, flags)?;
        macro_rules! require {
            ($($callback:ident $(with $other:ident)?),*) => {$(
                if table.$callback.is_none() $(&& table.$other.is_some())? {
                    return Err(pointers::null(stringify!($callback)));
                }
            )*};
        }
        require!(allocate, deallocate, symbol);
        require!(submit_copy with submit_zero, submit_copy with submit_scatter);
        if table.submit_copy.is_some() {
            require!(submit_zero with zero, submit_scatter with scatter);
        } else {
            require!(copy);
        }
        require!(record, wait, is_complete, block_on, destroy_event);
        require!(leave with enter, destroy_queue with create_queue);
        require!(unload with load, launch with kernel);
        let identity = match table.identity {
            0 if table.copy_peer.is_some() => {
                return Err(error!(
                    InvalidArgument,
                    "`copy_peer` needs an `identity` that is not 0"
                ));
            }
            // No address has the top bit.
            0 => 1 << 63 | next_unique_id(),
            identity => identity,
        };
        Ok(Self { table, name: intern(name), identity })
    }
}

/// Calls one entry of the table. One that is absent is `Unsupported`.
macro_rules! call_entry {
    ($self:ident.$entry:ident($($argument:expr),*)) => {
        match $self.table.$entry {
            Some(entry) => callback(concat!("the back end's ", stringify!($entry)), || {
                // SAFETY: the embedder guarantees its table, and the trait's caller the rest.
                unsafe { entry($self.table.user, $($argument),*) }
            }),
            None => Err(error!(Unsupported, "the back end has no `{}`", stringify!($entry))),
        }
    };
}

/// Calls the entry that takes a submission if the table has those, and else the one that takes a queue.
macro_rules! submit_entry {
    ($self:ident.$submit:ident | $plain:ident($submission:ident, $($argument:expr),*)) => {
        match $self.table.submit_copy {
            Some(_) => submit($submission, |it| call_entry!($self.$submit(it, $($argument),*))),
            None => call_entry!($self.$plain(pointer($submission.queue.0), $($argument),*)),
        }
    };
}

#[inline]
fn submit(
    Submission { queue, wait_list, event }: Submission<'_>,
    call: impl FnOnce(&dg_submission) -> Result<()>,
) -> Result<()> {
    let mut returned = pointer(event.as_ref().map_or(0, |event| event.0));
    call(&dg_submission {
        queue: pointer(queue.0),
        wait_list: if wait_list.is_empty() { null() } else { wait_list.as_ptr().cast() },
        wait_count: wait_list.len(),
        event: if event.is_some() { &raw mut returned } else { null_mut() },
    })?;
    match event {
        // The operation is enqueued, and nothing can tell when it ends.
        Some(_) if returned.is_null() => {
            Err(error!(DeviceFault, "the back end enqueued an operation, but stored a null event"))
        }
        Some(event) => {
            *event = RawEvent(Opaque::new(returned).0);
            Ok(())
        }
        None => Ok(()),
    }
}

fn pointer(handle: usize) -> *mut c_void {
    Opaque(handle).pointer()
}

fn placement_code(placement: Placement) -> dg_placement {
    match placement {
        Placement::Device => DG_PLACEMENT_DEVICE,
        Placement::PinnedHost => DG_PLACEMENT_PINNED_HOST,
        Placement::Shared => DG_PLACEMENT_SHARED,
    }
}

fn describe(transfer: &Transfer) -> dg_transfer {
    let side = |endpoint| match endpoint {
        Endpoint::Host(pointer) => (pointer.expose_provenance() as u64, DG_MEMORY_HOST),
        Endpoint::Device(address, Memory::Symbol) => (address, DG_MEMORY_SYMBOL),
        Endpoint::Device(address, Memory::Allocated(placement)) => match placement {
            Placement::Device => (address, DG_MEMORY_DEVICE),
            Placement::PinnedHost => (address, DG_MEMORY_PINNED_HOST),
            Placement::Shared => (address, DG_MEMORY_SHARED),
        },
    };
    let ((to, to_memory), (from, from_memory)) = (side(transfer.to), side(transfer.from));
    dg_transfer {
        to,
        from,
        size: transfer.len,
        to_memory,
        from_memory,
        blocking: transfer.blocking,
    }
}

fn is_found(result: Result<()>) -> Result<bool> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        result => result.map(|()| true),
    }
}

/// Refuses the null that a callback leaves by reporting success and storing nothing.
fn stored(handle: usize, entry: &str) -> Result<usize> {
    match handle {
        0 => Err(error!(Driver, "the back end's {entry} succeeded, but stored null")),
        handle => Ok(handle),
    }
}

// SAFETY: the header asks of each callback what the trait asks of the method of the same meaning.
unsafe impl Backend for Embedder {
    offer_groups! {
        if |this|
        context_sync: ContextSync = this.table.synchronize.is_some(),
        reusable_events: ReusableEvents = this.table.create_event.is_some(),
        queues: Queues = this.table.create_queue.is_some(),
        zeroing: Zeroing = this.table.zero.is_some() || this.table.submit_zero.is_some(),
        scatter: Scatter = this.table.scatter.is_some() || this.table.submit_scatter.is_some(),
        peer_copies: PeerCopies = this.table.copy_peer.is_some(),
        modules: Modules = this.table.load.is_some(),
        kernels: Kernels = this.table.kernel.is_some()
    }

    fn info(&self) -> Info {
        let table = &self.table;
        Info {
            handle: table.identity as usize,
            alignment: table.alignment.max(1),
            immediate_write_bytes: table.immediate_write_bytes,
            host_copies_block: table.flags & DG_BACKEND_HOST_COPIES_BLOCK != 0,
            copies_take_events: table.submit_copy.is_some(),
            ..Info::new(self.name, self.identity, table.devices)
        }
    }

    fn allocate(&self, device: usize, bytes: usize, placement: Placement) -> Result<u64> {
        let mut address = 0;
        call_entry!(self.allocate(device, bytes, placement_code(placement), &mut address))?;
        stored(address as usize, "allocate").map(|_| address)
    }

    unsafe fn free(&self, device: usize, address: u64, placement: Placement) -> Result<()> {
        call_entry!(self.deallocate(device, address, placement_code(placement)))
    }

    unsafe fn copy(&self, submission: Submission<'_>, transfer: &Transfer) -> Result<()> {
        submit_entry!(self.submit_copy | copy(submission, &describe(transfer)))
    }

    unsafe fn record(&self, queue: RawQueue, event: &mut RawEvent) -> Result<()> {
        let mut recorded = pointer(event.0);
        call_entry!(self.record(pointer(queue.0), &mut recorded))?;
        *event = RawEvent(stored(Opaque::new(recorded).0, "record")?);
        Ok(())
    }

    unsafe fn wait(&self, queue: RawQueue, event: RawEvent) -> Result<()> {
        call_entry!(self.wait(pointer(queue.0), pointer(event.0)))
    }

    unsafe fn is_complete(&self, event: RawEvent) -> Result<bool> {
        let mut complete = false;
        call_entry!(self.is_complete(pointer(event.0), &mut complete)).map(|()| complete)
    }

    unsafe fn block_on(&self, event: RawEvent) -> Result<()> {
        call_entry!(self.block_on(pointer(event.0)))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        call_entry!(self.destroy_event(pointer(event.0)))
    }

    unsafe fn symbol(
        &self,
        module: RawModule,
        device: usize,
        name: &CStr,
    ) -> Result<Option<Symbol>> {
        let (module, mut address, mut size) = (pointer(module.0), 0, usize::MAX);
        let result =
            call_entry!(self.symbol(module, device, name.as_ptr(), &mut address, &mut size));
        let size = (size != usize::MAX).then_some(size);
        Ok(is_found(result)?.then_some(Symbol { address, size }))
    }

    fn enter(&self) -> Result<Switch> {
        let (mut restore, mut previous) = (false, null_mut());
        if self.table.enter.is_some() {
            call_entry!(self.enter(&mut restore, &mut previous))?;
        }
        Ok(if restore { Switch::Restore(Opaque::new(previous).0) } else { Switch::None })
    }

    unsafe fn leave(&self, previous: usize) {
        if let Some(leave) = self.table.leave {
            unsafe { leave(self.table.user, pointer(previous)) }
        }
    }

    unsafe fn is_idle(&self, queue: RawQueue, _: Duration) -> Result<bool> {
        let mut idle = false;
        if self.table.is_idle.is_some() {
            call_entry!(self.is_idle(pointer(queue.0), &mut idle))?;
        }
        Ok(idle)
    }
}

impl ContextSync for Embedder {
    fn synchronize(&self) -> Result<()> {
        call_entry!(self.synchronize())
    }
}

impl ReusableEvents for Embedder {
    fn create_event(&self) -> Result<RawEvent> {
        let mut event = null_mut();
        call_entry!(self.create_event(&mut event))?;
        stored(Opaque::new(event).0, "create_event").map(RawEvent)
    }
}

impl Queues for Embedder {
    fn create_queue(&self, device: usize) -> Result<RawQueue> {
        let mut queue = null_mut();
        call_entry!(self.create_queue(device, &mut queue)).map(|()| RawQueue(Opaque::new(queue).0))
    }

    unsafe fn destroy_queue(&self, queue: RawQueue) -> Result<()> {
        call_entry!(self.destroy_queue(pointer(queue.0)))
    }
}

impl Zeroing for Embedder {
    unsafe fn zero(&self, submission: Submission<'_>, address: u64, len: usize) -> Result<()> {
        submit_entry!(self.submit_zero | zero(submission, address, len))
    }
}

impl Scatter for Embedder {
    fn scatter_info(&self) -> ScatterInfo {
        ScatterInfo {
            min_pieces: self.table.scatter_min_pieces.max(1),
            max_inline_bytes: self.table.scatter_max_inline_bytes,
            reaches_slots: self.table.flags & DG_BACKEND_SCATTER_REACHES_SLOTS != 0,
        }
    }

    fn load_scatter(&self, device: usize) -> Result<()> {
        if self.table.load_scatter.is_some() {
            call_entry!(self.load_scatter(device))
        } else {
            Ok(())
        }
    }

    unsafe fn enqueue_scatter(
        &self,
        submission: Submission<'_>,
        piece_count: usize,
        table: Table<'_>,
    ) -> Result<()> {
        let (inline, size, address) = match table {
            Table::Inline(bytes) => (bytes.as_ptr().cast(), bytes.len(), 0),
            Table::Device(address) => (null(), 0, address),
        };
        submit_entry!(self.submit_scatter | scatter(submission, piece_count, inline, size, address))
    }
}

impl PeerCopies for Embedder {
    unsafe fn copy_peer(
        &self,
        Submission { queue, .. }: Submission<'_>,
        source: usize,
        transfer: &Transfer,
    ) -> Result<()> {
        call_entry!(self.copy_peer(pointer(queue.0), source as u64, &describe(transfer)))
    }
}

impl Modules for Embedder {
    fn load(&self, code: Code<'_>) -> Result<RawModule> {
        let Code::Bytes(code) = code else {
            return Err(error!(Unsupported, "this back end loads only bytes"));
        };
        let mut module = null_mut();
        call_entry!(self.load(code.as_ptr().cast(), code.len(), &mut module))?;
        Ok(RawModule(Opaque::new(module).0))
    }

    unsafe fn unload(&self, module: RawModule) -> Result<()> {
        call_entry!(self.unload(pointer(module.0)))
    }
}

impl Kernels for Embedder {
    unsafe fn kernel(&self, module: RawModule, name: &CStr) -> Result<Option<RawKernel>> {
        let mut kernel = null_mut();
        let found =
            is_found(call_entry!(self.kernel(pointer(module.0), name.as_ptr(), &mut kernel)))?;
        Ok(found.then_some(RawKernel(Opaque::new(kernel).0)))
    }

    unsafe fn launch(
        &self,
        Submission { queue, .. }: Submission<'_>,
        kernel: RawKernel,
        config: &LaunchConfig,
        arguments: &[Argument<'_>],
    ) -> Result<()> {
        let describe = |argument: &Argument<'_>| match *argument {
            Argument::Value(bytes) => dg_argument {
                kind: DG_ARGUMENT_VALUE,
                value: bytes.as_ptr().cast(),
                size: bytes.len(),
            },
            Argument::Address(address) => {
                dg_argument { kind: DG_ARGUMENT_ADDRESS, value: pointer(address as usize), size: 0 }
            }
        };
        let arguments: SmallVec<_, 16> = arguments.iter().map(describe).collect();
        let config = dg_launch_config {
            grid: config.grid_dim.into(),
            block: config.block_dim.into(),
            shared_bytes: config.shared_mem_bytes,
            struct_size: size_of::<dg_launch_config>(),
        };
        let (queue, kernel) = (pointer(queue.0), pointer(kernel.0));
        call_entry!(self.launch(queue, kernel, &config, arguments.as_ptr(), arguments.len()))
    }
}
