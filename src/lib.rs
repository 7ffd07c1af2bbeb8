//! SYCL-style device globals for GPU programs: one value for each (device, context), shared by
//! every module, made on first use, and freed with the context.
//!
//! Declare globals with [`device_global!`] or a [`Registry`]. Attach a context with [`cuda::attach`]
//! or [`host::attach`], load an [`Image`], and launch and copy on a [`Queue`].
//!
//! Every use is ordered after its global's initialisation. Beyond that, as in CUDA and SYCL, work
//! on different queues is ordered only by [events](Queue::after) and
//! [exclusive use](Queue::exclusive).

#[cfg(not(target_pointer_width = "64"))]
compile_error!("device-global needs a 64-bit target, as the drivers do");

mod api;
pub mod backend;
#[cfg(feature = "capi")]
#[doc(hidden)]
pub mod capi;
mod context;
mod copy;
pub mod cuda;
pub mod dpcpp;
mod error;
mod format;
pub mod host;
mod image;
mod instance;
pub mod limits;
mod memory;
#[cfg(feature = "opencl")]
pub mod opencl;
mod placement;
#[cfg(all(test, device_global_loom))]
mod protocols;
mod queue;
mod registry;
mod sync;
#[cfg(feature = "testing")]
pub mod testing;
mod transfer;

pub use cudarc::driver::LaunchConfig;
pub use {bytemuck, cudarc};

pub use self::api::{
    AnyGlobal, Elements, Global, HostView, Kernel, KernelArg, Launch, Pending, PendingRead,
    Prepared, ReadBatch, ReadSet, Snapshot, TeardownGuard, Value, WaitList, WriteBatch, access,
};
pub use self::context::{
    Context, ContextBuilder, Event, HandleCache, HandleKind, HookId, Image, InstanceReport, Lease,
    Queue, Report,
};
pub use self::error::{Error, ErrorKind, Result};
pub use self::image::{Manifest, Source};
pub use self::placement::Placement;
pub use self::registry::{Declaration, HostAccess, Registry};

#[doc(hidden)]
pub mod __private {
    pub use inventory::submit;

    pub use crate::registry::layout::{FieldLayout, StructLayout};
    pub use crate::registry::statics::{Listed, Static, StaticOptions};
}

/// Parsers that no public call reaches without a driver.
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod __fuzzing {
    use std::borrow::Cow;

    pub fn prepare_for_driver(image: &[u8]) -> crate::Result<Cow<'_, [u8]>> {
        crate::format::prepare_for_driver(image)
    }

    pub fn mangle(name: &str) -> Cow<'_, str> {
        crate::format::symbol::mangle(name)
    }

    pub fn demangle(symbol: &str) -> Cow<'_, str> {
        crate::format::symbol::demangle(symbol)
    }
}

#[cfg(doctest)]
mod misuse;

/// Compiles and runs the code in the guides.
#[cfg(doctest)]
mod guides {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/rust.md")]
    struct Rust;
}

/// An ELF note that tells a C++ plugin that this program has its own copy of the library. See
/// `capi/cuda_runtime/unit.c`.
#[cfg(target_os = "linux")]
#[used]
#[unsafe(link_section = ".note.device_global")]
static NOTE: Note = Note([14, 0, 1], *b"device_global\0\0\0");

#[cfg(target_os = "linux")]
#[repr(C)]
struct Note([u32; 3], [u8; 16]);
