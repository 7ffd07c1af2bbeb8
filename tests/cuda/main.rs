//! What only CUDA has. Every test needs a GPU; run them one at a time, since some measure its memory.

mod compiled;
#[path = "../support/compiler.rs"]
mod compiler;
mod cublas;
mod engine;
mod graphs;
mod interop;
mod launches;
mod owned_graphs;
#[path = "../support/mod.rs"]
mod support;
mod teardown;

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, sys};
use device_global::testing::fixture::{Fixture, get_error_kind};
use device_global::testing::{Adapted, Audit, CudaPlatform, Program};
use device_global::{ErrorKind, Image, LaunchConfig, Queue, Registry, cuda};

type AnyResult<T = ()> = Result<T, Box<dyn std::error::Error>>;

const ONE_THREAD: LaunchConfig =
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };

/// A fixture whose queue wraps a cudarc stream.
struct Gpu {
    inner: Fixture<Arc<CudaContext>>,
    stream: Arc<CudaStream>,
}

impl std::ops::Deref for Gpu {
    type Target = Fixture<Arc<CudaContext>>;

    fn deref(&self) -> &Self::Target {
        &self.inner
    }
}

impl Gpu {
    fn new() -> AnyResult<Self> {
        // Making the primary context again for every test would take most of their time.
        static KEPT: std::sync::Once = std::sync::Once::new();
        let native = cuda::primary_context(0)?;
        KEPT.call_once(|| std::mem::forget(native.clone()));
        Self::on(native)
    }

    fn on(native: Arc<CudaContext>) -> AnyResult<Self> {
        let (stream, builder) = (native.new_stream()?, cuda::builder(&native)?);
        let inner = Fixture::attach(builder, (native, &Registry::new()), |_, context| {
            context.queue(&stream)
        })?;
        Ok(Self { inner, stream })
    }

    fn load(&self, globals: &[(&str, usize)]) -> AnyResult<Image> {
        Ok(self.context.load(ptx(globals))?)
    }

    fn finish(self) -> AnyResult {
        Ok(self.inner.finish()?)
    }
}

fn ptx(globals: &[(&str, usize)]) -> String {
    CudaPlatform::compile(&Program::new(globals.iter().copied()))
}

/// Adds to the first word of one of a test program's symbols.
fn add(image: &Image, queue: &Queue, symbol: u32, amount: u32) -> device_global::Result<()> {
    let kernel = image.kernel("add")?;
    // SAFETY: these are the kernel's arguments, and every test's symbols hold a word.
    unsafe {
        kernel.launch_builder(queue)?.arg(&symbol).arg(&0_u32).arg(&amount).launch(ONE_THREAD)
    }
}

fn current_context() -> AnyResult<sys::CUcontext> {
    Ok(cudarc::driver::result::ctx::get_current()?.unwrap_or(std::ptr::null_mut()))
}
