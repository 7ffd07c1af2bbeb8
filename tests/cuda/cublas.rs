//! Real cuBLAS on the handle cache.

use cudarc::cublas::sys as blas;

use super::*;

#[test]
#[ignore = "needs a CUDA GPU and cuBLAS"]
fn ten_thousand_short_threads_use_one_handle() -> AnyResult {
    let gpu = Gpu::on(CudaPlatform::new_context()?)?;
    let (ones, sums) = (
        gpu.registry.declare("ONES", &[1.0_f32; 4])?,
        gpu.registry.declare("SUMS", &[0.0_f32; 4])?,
    );
    let add_ones = || -> device_global::Result<()> {
        let (from, to) = (ones.address(&gpu.queue)?, sums.address(&gpu.queue)?);
        // SAFETY: both globals hold four floats, and the handle's context is current.
        let status = gpu.context.cublas()?.lease(&gpu.queue)?.run(|handle| unsafe {
            blas::cublasSaxpy_v2(handle.raw(), 4, &1.0, from as _, 1, to as _, 1)
        })?;
        assert_eq!(status, blas::cublasStatus_t::CUBLAS_STATUS_SUCCESS);
        Ok(())
    };
    for _ in 0..10_000 {
        std::thread::scope(|scope| scope.spawn(add_ones).join().unwrap())?;
    }
    assert_eq!(sums.read(&gpu.queue)?, [10_000.0; 4]);
    gpu.context.teardown()?;
    let report = gpu.context.report()?;
    assert_eq!((report.handles_created, report.handles_destroyed), (1, 1));
    gpu.finish()
}

#[test]
#[ignore = "needs a CUDA GPU and cuBLAS"]
fn lease_starts_with_default_modes() -> AnyResult {
    use blas::cublasMath_t::{CUBLAS_DEFAULT_MATH, CUBLAS_PEDANTIC_MATH};
    use blas::cublasPointerMode_t::{CUBLAS_POINTER_MODE_DEVICE, CUBLAS_POINTER_MODE_HOST};
    let gpu = Gpu::new()?;
    for queue in [&gpu.queue, &gpu.queue, &gpu.context.create_queue(0)?] {
        let mut modes = (CUBLAS_POINTER_MODE_DEVICE, CUBLAS_PEDANTIC_MATH);
        // SAFETY: the handle is live.
        gpu.context.cublas()?.lease(queue)?.run(|handle| unsafe {
            blas::cublasGetPointerMode_v2(handle.raw(), &mut modes.0);
            blas::cublasGetMathMode(handle.raw(), &mut modes.1);
            blas::cublasSetPointerMode_v2(handle.raw(), CUBLAS_POINTER_MODE_DEVICE);
            blas::cublasSetMathMode(handle.raw(), CUBLAS_PEDANTIC_MATH);
        })?;
        assert_eq!(modes, (CUBLAS_POINTER_MODE_HOST, CUBLAS_DEFAULT_MATH));
    }
    gpu.finish()
}
