//! The values that cross the [`Backend`](super::Backend) trait.

use std::any::Any;

use crate::placement::Placement;

/// A native queue, such as a `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawQueue(pub usize);

/// A native event, such as a `CUevent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct RawEvent(pub usize);

impl RawEvent {
    /// No event yet.
    pub const NONE: Self = Self(0);
}

/// A native module or program, such as a `CUmodule`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawModule(pub usize);

/// A native kernel, such as a `CUfunction`. It lives as long as its module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawKernel(pub usize);

/// How a back end's operations behave. Start from [`Info::new`], which assumes the least.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Info {
    /// The kind of back end, such as `"cuda"`.
    pub name: &'static str,
    /// Tells this native context from every other of its kind. Attaching one identity twice
    /// shares the state, so it may be reused only after teardown.
    pub identity: u64,
    /// The native context's handle. A new identity at the same non-zero handle ends the old one.
    pub handle: usize,
    /// The number of devices in the context.
    pub devices: usize,
    /// What [`allocate`](super::Backend::allocate) aligns to, a power of two.
    pub alignment: usize,
    /// Non-blocking writes up to this many bytes are done with their source when the call returns.
    /// It is ignored with `host_copies_block`.
    pub immediate_write_bytes: usize,
    /// Writes of more than 64 KiB, all reads and copies within host memory block behind their
    /// queue, as they do on CUDA. The library then stages them in pinned and device memory.
    pub host_copies_block: bool,
    /// With `host_copies_block`, a copy from this many bytes on is faster through pinned memory,
    /// which several threads fill. It is at least 2 MiB.
    pub staged_copy_bytes: usize,
    /// [`copy`](super::Backend::copy) honours its [`Submission`]'s wait list and event, and so do
    /// [`Zeroing`](super::Zeroing) and [`Scatter`](super::Scatter). Otherwise, and for other
    /// operations, the library waits and records by separate calls.
    pub copies_take_events: bool,
    /// [`free`](super::Backend::free) and [`unload`](super::Modules::unload) are safe while work
    /// uses their resource, and end no capture. Calls that must not end one then skip
    /// [`synchronize`](super::ContextSync::synchronize).
    pub releases_wait_for_work: bool,
}

impl Info {
    /// Describes a back end that has only the required operations.
    pub fn new(name: &'static str, identity: u64, devices: usize) -> Self {
        Self {
            name,
            identity,
            handle: 0,
            devices,
            alignment: 1,
            immediate_write_bytes: 0,
            host_copies_block: false,
            staged_copy_bytes: 2 << 20,
            copies_take_events: false,
            releases_wait_for_work: false,
        }
    }
}

/// Where an operation is enqueued, what it waits for, and where its event goes.
#[derive(Debug)]
#[non_exhaustive]
pub struct Submission<'a> {
    /// The queue.
    pub queue: RawQueue,
    /// Events that must complete before the operation starts. It is empty unless
    /// [`Info::copies_take_events`].
    pub wait_list: &'a [RawEvent],
    /// Takes the operation's own event, as in [`record`](super::Backend::record). It is `None` unless
    /// [`Info::copies_take_events`]. A failure to store it after enqueuing is a
    /// [`DeviceFault`](crate::ErrorKind::DeviceFault).
    pub event: Option<&'a mut RawEvent>,
}

impl From<RawQueue> for Submission<'_> {
    #[inline(always)]
    fn from(queue: RawQueue) -> Self {
        Self { queue, wait_list: &[], event: None }
    }
}

/// When a [`Scatter`](super::Scatter) is faster than copies.
#[derive(Clone, Copy, Debug)]
pub struct ScatterInfo {
    /// With fewer pieces than this, a copy each is cheaper.
    pub min_pieces: usize,
    /// A larger table is uploaded first and passed as [`Table::Device`].
    pub max_inline_bytes: usize,
    /// A module's pointer slots are ordinary device memory, which a scatter may write.
    pub reaches_slots: bool,
}

/// One entry of a scatter [`Table`].
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Piece {
    /// Where the bytes go.
    pub address: u64,
    /// Where the bytes are, from the start of the table: a multiple of 8.
    pub offset: u32,
    /// How many bytes there are.
    pub len: u32,
}

/// An array of [`Piece`]s that do not overlap, followed by their bytes. It is aligned to 8.
#[derive(Clone, Copy, Debug)]
pub enum Table<'a> {
    /// In host memory, which the back end must copy during the call.
    Inline(&'a [u8]),
    /// At this device address.
    Device(u64),
}

/// What a device address points into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// Memory from [`allocate`](super::Backend::allocate), or the application's own.
    Allocated(Placement),
    /// A module's [`Symbol`].
    Symbol,
}

impl Memory {
    /// Ordinary device memory.
    pub const DEVICE: Self = Self::Allocated(Placement::Device);
}

/// One side of a [`Transfer`].
#[derive(Clone, Copy, Debug)]
pub enum Endpoint {
    /// Ordinary host memory.
    Host(*mut u8),
    /// An address that the device understands.
    Device(u64, Memory),
}

impl Endpoint {
    /// Whether the bytes lie in host memory, pinned or not.
    #[inline]
    pub(crate) fn is_on_host(self) -> bool {
        matches!(self, Self::Host(_) | Self::Device(_, Memory::Allocated(Placement::PinnedHost)))
    }
}

/// One copy. At least one side is [`Endpoint::Device`], the sides do not overlap, and `len` is not 0.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// Where the bytes go.
    pub to: Endpoint,
    /// Where the bytes come from.
    pub from: Endpoint,
    /// How many bytes there are.
    pub len: usize,
    /// The copy must have ended when the call returns. After an error, it must at least be done
    /// with the host side.
    pub blocking: bool,
}

/// A variable in a module.
#[derive(Clone, Copy, Debug)]
pub struct Symbol {
    /// An address that [`copy`](super::Backend::copy) accepts as [`Memory::Symbol`], with any
    /// offset inside the variable added.
    pub address: u64,
    /// Its size in bytes, if the driver tells.
    pub size: Option<usize>,
}

/// Code for [`load`](super::Modules::load).
#[derive(Clone, Copy)]
pub enum Code<'a> {
    /// A file's contents, such as PTX.
    Bytes(&'a [u8]),
    /// A type of the back end's own, such as a [`host::Module`](crate::host::Module).
    Object(&'a dyn Any),
}

/// One argument of a kernel.
#[derive(Clone, Copy, Debug)]
pub enum Argument<'a> {
    /// Plain data.
    Value(&'a [u8]),
    /// A pointer to device memory.
    Address(u64),
}

/// What [`enter`](super::Backend::enter) did to the calling thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Switch {
    /// Nothing: the context was current, or the driver has no such notion.
    None,
    /// The context is current now and may stay so.
    Stay,
    /// The context is current now, until [`leave`](super::Backend::leave) gets this value.
    Restore(usize),
}

/// Describes a queue that the application owns, for
/// [`Context::adopt_queue`](crate::Context::adopt_queue).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct NativeQueue {
    /// The handle.
    pub raw: RawQueue,
    /// The index of its device in the context.
    pub device: usize,
    /// Whether work starts only when earlier work has ended. On a queue that is not, the library
    /// puts barriers around its own work, except in [event-based calls](crate::WaitList).
    pub in_order: bool,
    /// The handle means another queue on each thread.
    pub per_thread: bool,
    /// The handle means something only while its context is current.
    pub needs_current: bool,
}

impl NativeQueue {
    /// Describes an ordinary in-order queue.
    pub fn new(raw: RawQueue, device: usize) -> Self {
        Self { raw, device, in_order: true, per_thread: false, needs_current: false }
    }
}
