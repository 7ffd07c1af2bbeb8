//! The table of callbacks by which an embedder brings its own back end.

use std::ffi::{c_char, c_void};

use super::launch::{dg_argument, dg_launch_config};
use super::registry::dg_placement;
use super::status::dg_status;

/// What an address points into.
pub type dg_memory = u32;
/// Memory of `DG_PLACEMENT_DEVICE`, or the caller's own device memory.
pub const DG_MEMORY_DEVICE: dg_memory = 0;
/// Memory of `DG_PLACEMENT_PINNED_HOST`.
pub const DG_MEMORY_PINNED_HOST: dg_memory = 1;
/// Memory of `DG_PLACEMENT_SHARED`.
pub const DG_MEMORY_SHARED: dg_memory = 2;
/// A module's variable: what `symbol` gave, plus an offset.
pub const DG_MEMORY_SYMBOL: dg_memory = 3;
/// Ordinary host memory: the address is a pointer.
pub const DG_MEMORY_HOST: dg_memory = 4;

/// Reads, copies within host memory, and writes above `immediate_write_bytes` block behind their
/// queue, as on CUDA. The library then stages them in pinned and device memory.
pub const DG_BACKEND_HOST_COPIES_BLOCK: u32 = 1;
/// A piece of a scatter may be a module's pointer slot.
pub const DG_BACKEND_SCATTER_REACHES_SLOTS: u32 = 2;

/// One copy. At most one side is `DG_MEMORY_HOST`, the sides do not overlap, and `size` is not 0.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct dg_transfer {
    /// Where the bytes go.
    pub to: u64,
    /// Where they come from.
    pub from: u64,
    /// Their number.
    pub size: usize,
    /// What `to` points into.
    pub to_memory: dg_memory,
    /// What `from` points into.
    pub from_memory: dg_memory,
    /// The copy must have ended when the callback returns, and not go on after an error.
    pub blocking: bool,
}

/// Where an operation is enqueued, what it waits for, and where its event goes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct dg_submission {
    /// The native queue.
    pub queue: *mut c_void,
    /// Native events that must complete before the operation starts. Null if there are none.
    pub wait_list: *const *mut c_void,
    /// Their number.
    pub wait_count: usize,
    /// Null, or takes the operation's own event, as in `record`.
    pub event: *mut *mut c_void,
}

/// One write of a scatter. A table is an array of these, which do not overlap, and then their bytes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct dg_piece {
    /// Where the bytes go.
    pub address: u64,
    /// Where they are, from the start of the table: a multiple of 8.
    pub offset: u32,
    /// Their number.
    pub size: u32,
}

/// One native context of the embedder's, with all its devices.
///
/// `allocate` to `symbol` are required, with `submit_copy` or `copy`, and the rest optional.
/// Callbacks run on many threads at once, between `enter` and `leave` unless they say otherwise, and
/// may call nothing of this library but `dg_fail`. `DG_DEVICE_FAULT` and `DG_CONTEXT_LOST` are final
/// for the context; after any other failure a callback has had no effect. Queues, events, modules
/// and kernels are the embedder's own pointers; an event is never null.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct dg_backend {
    /// `sizeof(dg_backend)`.
    pub struct_size: usize,
    /// The kind of back end: any name but "cuda", "host" and "opencl".
    pub name: *const c_char,
    /// Passed to each callback. The library never owns it.
    pub user: *mut c_void,
    /// Tells this native context from every other of its kind; its address will do. It can be
    /// reused after teardown. While one is attached, attaching it again keeps the first table.
    /// With 0, every attachment is a context of its own.
    pub identity: u64,
    /// The number of devices.
    pub devices: usize,
    /// What `allocate` aligns to: a power of two, or 0 for no promise.
    pub alignment: usize,
    /// `copy` takes the source of a write of up to this many bytes during the call.
    pub immediate_write_bytes: usize,
    /// With fewer pieces than this, a copy each is cheaper than `scatter`.
    pub scatter_min_pieces: usize,
    /// A larger table reaches `scatter` in device memory.
    pub scatter_max_inline_bytes: usize,
    /// `DG_BACKEND_` flags.
    pub flags: u32,

    /// Allocates `size` bytes, never 0, without waiting for work on the device. The host can use
    /// pinned memory at its address. A placement may be `DG_UNSUPPORTED`.
    pub allocate: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            device: usize,
            size: usize,
            placement: dg_placement,
            address: *mut u64,
        ) -> dg_status,
    >,
    /// Frees what `allocate` gave. No work uses it any more.
    pub deallocate: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            device: usize,
            address: u64,
            placement: dg_placement,
        ) -> dg_status,
    >,
    /// Enqueues a copy, unless there is `submit_copy`.
    pub copy: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            queue: *mut c_void,
            transfer: *const dg_transfer,
        ) -> dg_status,
    >,
    /// Stores a new event that completes when all work now on the queue has ended. With
    /// `create_event`, it records the event that is there instead.
    pub record: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            queue: *mut c_void,
            event: *mut *mut c_void,
        ) -> dg_status,
    >,
    /// Makes all later work on the queue wait for the event, even if that is then destroyed or
    /// recorded again.
    pub wait: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            queue: *mut c_void,
            event: *mut c_void,
        ) -> dg_status,
    >,
    /// Tells whether the event is complete.
    pub is_complete: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            event: *mut c_void,
            complete: *mut bool,
        ) -> dg_status,
    >,
    /// Blocks until the event is complete.
    pub block_on: Option<unsafe extern "C" fn(user: *mut c_void, event: *mut c_void) -> dg_status>,
    /// Releases an event, complete or not. It may be called without `enter`.
    pub destroy_event:
        Option<unsafe extern "C" fn(user: *mut c_void, event: *mut c_void) -> dg_status>,
    /// Finds a module's variable on a device, or is `DG_NOT_FOUND`. The address only has to mean
    /// something to `copy`, with an offset added. Leave `size` alone if the driver does not tell it.
    pub symbol: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            module: *mut c_void,
            device: usize,
            name: *const c_char,
            address: *mut u64,
            size: *mut usize,
        ) -> dg_status,
    >,

    /// Makes the context current on this thread. If `leave` must undo that, it sets `restore`, and
    /// stores what `leave` needs in `previous`.
    pub enter: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            restore: *mut bool,
            previous: *mut *mut c_void,
        ) -> dg_status,
    >,
    /// Undoes `enter`, and comes with it.
    pub leave: Option<unsafe extern "C" fn(user: *mut c_void, previous: *mut c_void)>,
    /// Blocks until all work in the context has ended. Without it the library waits for the queues
    /// that it knows.
    pub synchronize: Option<unsafe extern "C" fn(user: *mut c_void) -> dg_status>,
    /// Makes an event that can be recorded many times, so that events are pooled.
    pub create_event:
        Option<unsafe extern "C" fn(user: *mut c_void, event: *mut *mut c_void) -> dg_status>,
    /// Makes an in-order queue that waits for no other.
    pub create_queue: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            device: usize,
            queue: *mut *mut c_void,
        ) -> dg_status,
    >,
    /// Releases what `create_queue` gave, and comes with it.
    pub destroy_queue:
        Option<unsafe extern "C" fn(user: *mut c_void, queue: *mut c_void) -> dg_status>,
    /// Tells whether the queue is known to have no work left.
    pub is_idle: Option<
        unsafe extern "C" fn(user: *mut c_void, queue: *mut c_void, idle: *mut bool) -> dg_status,
    >,
    /// Enqueues the zeroing of allocated memory.
    pub zero: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            queue: *mut c_void,
            address: u64,
            size: usize,
        ) -> dg_status,
    >,
    /// Gets `scatter` ready for a device. It may wait for work there.
    pub load_scatter: Option<unsafe extern "C" fn(user: *mut c_void, device: usize) -> dg_status>,
    /// Enqueues the writes of a table of `pieces` pieces as one operation. The table is `size` bytes
    /// at `table`, to be copied during the call, or at `device_table` if `table` is null.
    pub scatter: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            queue: *mut c_void,
            pieces: usize,
            table: *const dg_piece,
            size: usize,
            device_table: u64,
        ) -> dg_status,
    >,
    /// Enqueues a copy from the context whose `identity` is `source`. With it, `wait` must accept
    /// the events of every context that has this `name` and this callback.
    pub copy_peer: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            queue: *mut c_void,
            source: u64,
            transfer: *const dg_transfer,
        ) -> dg_status,
    >,
    /// Loads code on every device, for `dg_image_load`.
    pub load: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            code: *const c_void,
            size: usize,
            module: *mut *mut c_void,
        ) -> dg_status,
    >,
    /// Releases what `load` gave, and comes with it.
    pub unload: Option<unsafe extern "C" fn(user: *mut c_void, module: *mut c_void) -> dg_status>,
    /// Finds a kernel that lives as long as its module, or is `DG_NOT_FOUND`.
    pub kernel: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            module: *mut c_void,
            name: *const c_char,
            kernel: *mut *mut c_void,
        ) -> dg_status,
    >,
    /// Enqueues a kernel for `dg_launch`, and comes with `kernel`. Globals arrive as addresses.
    pub launch: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            queue: *mut c_void,
            kernel: *mut c_void,
            config: *const dg_launch_config,
            arguments: *const dg_argument,
            count: usize,
        ) -> dg_status,
    >,

    /// Replaces `copy`: enqueues a copy after a wait list, and gives its event. With it, the
    /// event-based calls need no `record` or `wait` on an out-of-order queue.
    pub submit_copy: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            submission: *const dg_submission,
            transfer: *const dg_transfer,
        ) -> dg_status,
    >,
    /// Replaces `zero` in a table that has `submit_copy`.
    pub submit_zero: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            submission: *const dg_submission,
            address: u64,
            size: usize,
        ) -> dg_status,
    >,
    /// Replaces `scatter` in a table that has `submit_copy`.
    pub submit_scatter: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            submission: *const dg_submission,
            pieces: usize,
            table: *const dg_piece,
            size: usize,
            device_table: u64,
        ) -> dg_status,
    >,
}
