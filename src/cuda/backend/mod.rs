//! The CUDA driver behind [`Backend`]. It calls only what CUDA 12.0 has.

#![allow(clippy::undocumented_unsafe_blocks, reason = "the promises of the traits' callers")]

mod broadcast;
pub(crate) mod graph;
pub(crate) mod green;
mod launch;
pub(crate) mod module;
mod scatter;
pub(crate) mod status;

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::{OnceLock, Weak};
use std::time::Duration;

use cudarc::driver::sys::{self, CUdevice_attribute};
use cudarc::driver::{CudaContext, LaunchConfig};

use self::scatter::ScatterKernels;
use self::status::{call, call_raw, is_ready, with_relaxed_capture_mode};
use crate::backend::*;
use crate::error::{Result, error};
use crate::placement::Placement;

pub(crate) const NAME: &str = "cuda";
const LEGACY_STREAM: usize = 1;
pub(crate) const PER_THREAD_STREAM: usize = 2;

pub(crate) struct CudaBackend {
    handle: usize,
    identity: u64,
    kind: ContextKind,
    device: sys::CUdevice,
    writes_64_bit_values: OnceLock<bool>,
    scatter: OnceLock<ScatterKernels>,
}

/// Who ends the native context.
#[derive(Clone)]
pub(crate) enum ContextKind {
    /// The driver, when the last user releases it. The handle stays valid afterwards.
    Primary,
    /// cudarc, with this wrapper.
    Wrapped(Weak<CudaContext>),
    /// The application, unseen.
    Raw,
}

impl CudaBackend {
    /// # Safety
    /// `context` is a live context.
    pub unsafe fn new(
        context: sys::CUcontext,
        device: sys::CUdevice,
        kind: ContextKind,
    ) -> Result<Self> {
        status::load_driver()?;
        let mut identity = 0;
        // SAFETY: the caller's promise.
        unsafe { call!(cuCtxGetId(context, &mut identity)) }?;
        Ok(Self {
            handle: context as usize,
            identity,
            kind,
            device,
            writes_64_bit_values: OnceLock::new(),
            scatter: OnceLock::new(),
        })
    }

    fn get_attribute(&self, attribute: CUdevice_attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: a device's handle is valid for good.
        unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, self.device)) }.map(|()| value)
    }

    /// Whether a handle, or the thread's current context for null, is the context attached.
    #[inline]
    fn is_ours(&self, context: sys::CUcontext) -> bool {
        let mut identity = 0;
        // SAFETY: the handle is null, a primary context's, or kept valid by the user's handle.
        let status = unsafe { call_raw!(cuCtxGetId(context, &mut identity)) };
        status == 0 && identity == self.identity
    }

    /// A write of one aligned word takes two thirds of a copy's time. The driver rules it out for
    /// managed memory, and does not promise that it reaches the constant cache.
    unsafe fn write_word(
        &self,
        stream: sys::CUstream,
        to: u64,
        bytes: &[u8],
    ) -> Option<Result<()>> {
        // SAFETY: the stream and the address are valid, as `copy` requires.
        unsafe {
            if let Ok(word) = bytes.try_into()
                && to.is_multiple_of(4)
            {
                return Some(call!(cuStreamWriteValue32_v2(
                    stream,
                    to,
                    u32::from_ne_bytes(word),
                    0
                )));
            }
            let word = u64::from_ne_bytes(bytes.try_into().ok()?);
            let wide = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS;
            (*self.writes_64_bit_values.get_or_init(|| self.get_attribute(wide) == Ok(1))
                && to.is_multiple_of(8))
            .then(|| call!(cuStreamWriteValue64_v2(stream, to, word, 0)))
        }
    }
}

fn stream(queue: RawQueue) -> sys::CUstream {
    queue.0 as sys::CUstream
}

// SAFETY: each method is the driver call of the same meaning, and `info` states what CUDA's "API
// synchronization behavior" documents.
unsafe impl Backend for CudaBackend {
    offer_groups!(context_sync: ContextSync, reusable_events: ReusableEvents, queues: Queues, zeroing: Zeroing, scatter: Scatter, broadcast: Broadcast, peer_copies: PeerCopies, modules: Modules, kernels: Kernels, graphs: Graphs);

    fn info(&self) -> Info {
        Info {
            handle: self.handle,
            alignment: 256,
            host_copies_block: true,
            // The driver's own staging is as fast as a few threads, or as any number while the
            // host's side fits a cache.
            staged_copy_bytes: if crate::sync::count_cores() < 4 { usize::MAX } else { 32 << 20 },
            releases_wait_for_work: true,
            ..Info::new(NAME, self.identity, 1)
        }
    }

    fn is_alive(&self) -> bool {
        self.is_ours(self.handle as _)
    }

    fn has_ended(&self) -> bool {
        match &self.kind {
            ContextKind::Primary => !self.is_alive(),
            ContextKind::Wrapped(wrapper) => wrapper.strong_count() == 0,
            ContextKind::Raw => false,
        }
    }

    fn enter(&self) -> Result<Switch> {
        if self.is_ours(null_mut()) {
            return Ok(Switch::None);
        }
        if !self.is_alive() {
            return Err(error!(ContextLost, "the CUDA context was reset or destroyed"));
        }
        let mut previous = null_mut();
        unsafe {
            call!(cuCtxGetCurrent(&mut previous))?;
            call!(cuCtxSetCurrent(self.handle as _))?;
        }
        Ok(match self.kind {
            ContextKind::Primary if previous.is_null() => Switch::Stay,
            _ => Switch::Restore(previous as usize),
        })
    }

    unsafe fn leave(&self, previous: usize) {
        unsafe { call_raw!(cuCtxSetCurrent(previous as _)) };
    }

    fn allocate(&self, _: usize, bytes: usize, placement: Placement) -> Result<u64> {
        let (mut address, mut host) = (0, null_mut());
        let pinned = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let everywhere = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        with_relaxed_capture_mode(|| unsafe {
            match placement {
                Placement::Device => call!(cuMemAlloc_v2(&mut address, bytes)),
                Placement::Shared => call!(cuMemAllocManaged(&mut address, bytes, everywhere)),
                // With unified addressing the host's pointer is the device's too.
                Placement::PinnedHost => {
                    call!(cuMemHostAlloc(&mut host, bytes, pinned)).map(|()| address = host as u64)
                }
            }
        })?;
        Ok(address)
    }

    unsafe fn free(&self, _: usize, address: u64, placement: Placement) -> Result<()> {
        with_relaxed_capture_mode(|| unsafe {
            match placement {
                Placement::PinnedHost => call!(cuMemFreeHost(address as *mut c_void)),
                Placement::Device | Placement::Shared => call!(cuMemFree_v2(address)),
            }
        })
    }

    unsafe fn copy(
        &self,
        Submission { queue, .. }: Submission<'_>,
        transfer: &Transfer,
    ) -> Result<()> {
        let (stream, len) = (stream(queue), transfer.len);
        if let (Endpoint::Device(to, Memory::DEVICE), Endpoint::Host(from)) =
            (transfer.to, transfer.from)
            && len <= 8
            && let Some(result) =
                unsafe { self.write_word(stream, to, std::slice::from_raw_parts(from, len)) }
        {
            return result;
        }
        with_relaxed_capture_mode(|| unsafe {
            match (transfer.to, transfer.from) {
                (Endpoint::Device(to, _), Endpoint::Device(from, _)) => {
                    call!(cuMemcpyAsync(to, from, len, stream))?;
                }
                (Endpoint::Device(to, _), Endpoint::Host(from)) => {
                    call!(cuMemcpyHtoDAsync_v2(to, from.cast(), len, stream))?;
                }
                (Endpoint::Host(to), Endpoint::Device(from, _)) => {
                    call!(cuMemcpyDtoHAsync_v2(to.cast(), from, len, stream))?;
                }
                _ => {
                    return Err(error!(InvalidArgument, "neither side of the copy is on a device"));
                }
            }
            // The user's buffer may be pinned, and then the driver does not wait by itself.
            if transfer.blocking { call!(cuStreamSynchronize(stream)) } else { Ok(()) }
        })
    }

    unsafe fn record(&self, queue: RawQueue, event: &mut RawEvent) -> Result<()> {
        unsafe { call!(cuEventRecord(event.0 as _, stream(queue))) }
    }

    unsafe fn wait(&self, queue: RawQueue, event: RawEvent) -> Result<()> {
        unsafe { call!(cuStreamWaitEvent(stream(queue), event.0 as _, 0)) }
    }

    unsafe fn is_complete(&self, event: RawEvent) -> Result<bool> {
        is_ready(
            "cuEventQuery",
            with_relaxed_capture_mode(|| unsafe { call_raw!(cuEventQuery(event.0 as _)) }),
        )
    }

    unsafe fn block_on(&self, event: RawEvent) -> Result<()> {
        with_relaxed_capture_mode(|| unsafe { call!(cuEventSynchronize(event.0 as _)) })
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        unsafe { call!(cuEventDestroy_v2(event.0 as _)) }
    }

    unsafe fn is_idle(&self, queue: RawQueue, _: Duration) -> Result<bool> {
        is_ready(
            "cuStreamQuery",
            with_relaxed_capture_mode(|| unsafe { call_raw!(cuStreamQuery(stream(queue))) }),
        )
    }

    unsafe fn symbol(&self, module: RawModule, _: usize, name: &CStr) -> Result<Option<Symbol>> {
        unsafe { module::symbol(module, name) }
    }
}

impl ContextSync for CudaBackend {
    fn synchronize(&self) -> Result<()> {
        with_relaxed_capture_mode(|| unsafe { call!(cuCtxSynchronize()) })
    }
}

impl ReusableEvents for CudaBackend {
    fn create_event(&self) -> Result<RawEvent> {
        let mut event = null_mut();
        unsafe {
            call!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?
        };
        Ok(RawEvent(event as usize))
    }
}

impl Queues for CudaBackend {
    fn create_queue(&self, _: usize) -> Result<RawQueue> {
        let (mut stream, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        with_relaxed_capture_mode(|| unsafe { call!(cuStreamCreate(&mut stream, flags)) })?;
        Ok(RawQueue(stream as usize))
    }

    unsafe fn destroy_queue(&self, queue: RawQueue) -> Result<()> {
        with_relaxed_capture_mode(|| unsafe { call!(cuStreamDestroy_v2(stream(queue))) })
    }
}

impl Zeroing for CudaBackend {
    unsafe fn zero(
        &self,
        Submission { queue, .. }: Submission<'_>,
        address: u64,
        len: usize,
    ) -> Result<()> {
        with_relaxed_capture_mode(|| unsafe {
            call!(cuMemsetD8Async(address, 0, len, stream(queue)))
        })
    }
}

impl Scatter for CudaBackend {
    fn scatter_info(&self) -> ScatterInfo {
        // A kernel's store may not reach the constant cache.
        ScatterInfo { min_pieces: 3, max_inline_bytes: scatter::INLINE_BYTES, reaches_slots: false }
    }

    fn load_scatter(&self, _: usize) -> Result<()> {
        let loaded = with_relaxed_capture_mode(ScatterKernels::load)?;
        self.scatter.get_or_init(|| loaded);
        Ok(())
    }

    unsafe fn enqueue_scatter(
        &self,
        Submission { queue, .. }: Submission<'_>,
        piece_count: usize,
        table: Table<'_>,
    ) -> Result<()> {
        let scatter = self
            .scatter
            .get()
            .ok_or_else(|| error!(Unsupported, "the scatter kernel is not loaded"))?;
        unsafe { scatter.launch(stream(queue), piece_count, table) }
    }
}

impl Broadcast for CudaBackend {
    unsafe fn enqueue_broadcast(
        &self,
        Submission { queue, .. }: Submission<'_>,
        targets: &[u64],
        source: &[u8],
    ) -> Result<bool> {
        // The driver refuses a batch on the legacy stream.
        if queue.0 <= LEGACY_STREAM {
            return Ok(false);
        }
        with_relaxed_capture_mode(|| unsafe {
            broadcast::copy_batch(stream(queue), targets, source)
        })
    }
}

impl PeerCopies for CudaBackend {
    unsafe fn copy_peer(
        &self,
        Submission { queue, .. }: Submission<'_>,
        source: usize,
        transfer: &Transfer,
    ) -> Result<()> {
        let (Endpoint::Device(to, _), Endpoint::Device(from, _)) = (transfer.to, transfer.from)
        else {
            return Err(error!(InvalidArgument, "a peer copy is between devices"));
        };
        with_relaxed_capture_mode(|| unsafe {
            call!(cuMemcpyPeerAsync(
                to,
                self.handle as _,
                from,
                source as _,
                transfer.len,
                stream(queue)
            ))
        })
    }
}

impl Modules for CudaBackend {
    fn load(&self, code: Code<'_>) -> Result<RawModule> {
        with_relaxed_capture_mode(|| module::load(code))
    }

    unsafe fn unload(&self, module: RawModule) -> Result<()> {
        with_relaxed_capture_mode(|| unsafe { module::unload(module) })
    }
}

impl Kernels for CudaBackend {
    unsafe fn kernel(&self, module: RawModule, name: &CStr) -> Result<Option<RawKernel>> {
        with_relaxed_capture_mode(|| unsafe { module::kernel(module, name) })
    }

    #[inline(always)]
    unsafe fn launch(
        &self,
        Submission { queue, .. }: Submission<'_>,
        kernel: RawKernel,
        config: &LaunchConfig,
        arguments: &[Argument<'_>],
    ) -> Result<()> {
        unsafe { launch::launch_kernel(stream(queue), kernel.0, config, arguments) }
    }

    unsafe fn launch_if_current(
        &self,
        queue: RawQueue,
        kernel: RawKernel,
        config: &LaunchConfig,
        arguments: &[Argument<'_>],
    ) -> Result<bool> {
        if !self.is_ours(null_mut()) || unsafe { self.is_capturing(queue)? } {
            return Ok(false);
        }
        unsafe { self.launch(queue.into(), kernel, config, arguments) }.map(|()| true)
    }
}

impl Graphs for CudaBackend {
    fn graph_release_delay(&self) -> Duration {
        Duration::from_millis(50)
    }

    /// The legacy stream cannot be used while a blocking stream, such as a per-thread one, captures.
    fn is_any_thread_capturing(&self) -> Result<bool> {
        const STREAM_CAPTURE_IMPLICIT: i64 = 906;
        let queried = unsafe { self.is_capturing(RawQueue(LEGACY_STREAM)) };
        queried.or_else(|error| {
            if error.driver_code() == Some(STREAM_CAPTURE_IMPLICIT) { Ok(true) } else { Err(error) }
        })
    }

    #[inline]
    unsafe fn is_capturing(&self, queue: RawQueue) -> Result<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        unsafe { call!(cuStreamIsCapturing(stream(queue), &mut status)) }?;
        Ok(status != none)
    }

    unsafe fn keep_with_graph(&self, queue: RawQueue, resource: Box<dyn Send>) -> Result<()> {
        unsafe { graph::keep_with_graph(stream(queue), resource) }
    }
}
