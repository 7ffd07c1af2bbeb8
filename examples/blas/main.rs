//! Threads come and go, and multiply by a matrix in a device global with cuBLAS, in two contexts.
//! Each context has its own matrix, and only as many handles as threads use at one time.
//!
//! `cargo run --release --example blas --features cublas`

use std::process::ExitCode;
use std::sync::Arc;

use device_global::cudarc::cublas::result::sgemv;
use device_global::cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_T;
use device_global::cudarc::driver::{CudaContext, DevicePtr, DevicePtrMut, sys};
use device_global::{Context, cuda, device_global};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const SIDE: usize = 128;
const WAVES: usize = 25;
const THREADS_A_CONTEXT: usize = 4;

device_global! {
    /// Row after row.
    static MATRIX: [f32; SIDE * SIDE];
}

/// A context, and the matrix that it was given.
struct Site {
    gpu: Arc<CudaContext>,
    context: Context,
    matrix: Vec<f32>,
}

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("blas: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run() -> Result<()> {
    let gpu = cuda::primary_context(0).map_err(|error| format!("this needs a GPU: {error}"))?;
    println!("running on the GPU: {}", gpu.name()?);
    let sites = [Site::new(gpu.clone(), 1)?, Site::new(another_context(&gpu)?, 2)?];

    let threads_a_wave = sites.len() * THREADS_A_CONTEXT;
    for wave in 0..WAVES {
        std::thread::scope(|scope| {
            let spawn = |thread| {
                let site: &Site = &sites[thread % sites.len()];
                scope.spawn(move || site.multiply(&numbers(SIDE, wave * threads_a_wave + thread)))
            };
            let threads: Vec<_> = (0..threads_a_wave).map(spawn).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("a worker panicked"))
        })?;
    }
    println!("the products of all {} threads match the CPU's", WAVES * threads_a_wave);

    for Site { context, .. } in &sites {
        println!("\nbefore teardown: {}", context.report()?);
        context.teardown()?;
        let report = context.report()?;
        println!("after teardown: {report}");
        if !report.is_empty() || report.handles_created > THREADS_A_CONTEXT {
            return Err("there were more handles than needed, or something was left behind".into());
        }
    }
    Ok(())
}

impl Site {
    fn new(gpu: Arc<CudaContext>, seed: usize) -> Result<Self> {
        let (context, matrix) = (cuda::attach(&gpu)?, numbers(SIDE * SIDE, seed));
        MATRIX.write_at_blocking(&context.create_queue(0)?, 0, &matrix)?;
        Ok(Self { gpu, context, matrix })
    }

    /// Multiplies the matrix by a vector, and checks the product.
    fn multiply(&self, vector: &[f32]) -> Result<()> {
        let stream = self.gpu.new_stream()?;
        let queue = self.context.queue(&stream)?;
        let (input, mut output) = (stream.clone_htod(vector)?, stream.alloc_zeros::<f32>(SIDE)?);

        let handles = self.context.cublas()?;
        let mut lease = handles.lease(&queue)?;
        {
            let (a, n) = (MATRIX.address(&queue)? as *const f32, SIDE as i32);
            let ((x, _read), (y, _written)) =
                (input.device_ptr(&stream), output.device_ptr_mut(&stream));
            // SAFETY: the matrix and both vectors are device memory of the stated sizes.
            lease.run(|handle| unsafe {
                sgemv(handle.raw(), CUBLAS_OP_T, n, n, &1.0, a, n, x as _, 1, &0.0, y as _, 1)
            })??;
        }
        let product = stream.clone_dtoh(&output)?;
        stream.synchronize()?;

        let dot = |row: &[f32]| row.iter().zip(vector).map(|(a, x)| a * x).sum::<f32>();
        if !self.matrix.chunks(SIDE).map(dot).eq(product) {
            return Err("a product differs from the CPU's".into());
        }
        Ok(())
    }
}

/// Small whole numbers, whose sums are exact in any order.
fn numbers(len: usize, seed: usize) -> Vec<f32> {
    (0..len).map(|index| ((index + seed) * (index + 7) % 211 % 17) as f32 - 8.0).collect()
}

/// Makes a second context on the GPU. cudarc's call for that is missing from some of its bindings.
fn another_context(gpu: &CudaContext) -> Result<Arc<CudaContext>> {
    type Create = unsafe extern "C" fn(*mut sys::CUcontext, u32, sys::CUdevice) -> sys::CUresult;
    let mut context = std::ptr::null_mut();
    // SAFETY: the type is that in the driver's header, and cudarc becomes the context's owner.
    unsafe {
        let create = sys::culib().get::<Create>(b"cuCtxCreate_v2\0")?;
        create(&mut context, 0, gpu.cu_device()).result()?;
        Ok(CudaContext::from_raw_context(gpu.ordinal(), gpu.cu_device(), context)?)
    }
}
