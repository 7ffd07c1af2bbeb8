//! cuBLAS on the handle cache.

use cudarc::cublas::sys::{self, cublasHandle_t, cublasStatus_t};

use super::backend::NAME;
use super::backend::status::with_relaxed_capture_mode;
use super::toolkit::ToolkitLibrary;
use crate::context::{Context, HandleCache, HandleKind, Queue};
use crate::error::{Error, ErrorKind, Result, catch_panic, error};

/// More than the threads that can keep one GPU busy.
const DEFAULT_MAX_HANDLES: usize = 256;

/// cuBLAS as a [`HandleKind`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Cublas;

/// A cached cuBLAS handle.
#[derive(Debug)]
pub struct CublasHandle(usize);

impl CublasHandle {
    /// The handle, for calls inside [`Lease::run`](crate::Lease::run). Leave its stream as it is.
    /// Each lease starts with the default pointer and math modes.
    pub fn raw(&self) -> cublasHandle_t {
        self.0 as cublasHandle_t
    }
}

impl Context {
    /// Gives the context's cache of cuBLAS handles, with at most 256 unless
    /// [`handle_cache`](Self::handle_cache) has already created it with another limit.
    pub fn cublas(&self) -> Result<HandleCache<Cublas>> {
        self.handle_cache(Cublas, DEFAULT_MAX_HANDLES)
    }
}

#[inline(always)]
fn check(call: &str, status: cublasStatus_t) -> Result<()> {
    if status == cublasStatus_t::CUBLAS_STATUS_SUCCESS {
        Ok(())
    } else {
        Err(status_error(call, status))
    }
}

#[cold]
fn status_error(call: &str, status: cublasStatus_t) -> Error {
    let kind = match status {
        cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => ErrorKind::OutOfMemory,
        _ => ErrorKind::Driver,
    };
    Error::new(kind, format!("{call} failed with {status:?}")).with_driver_code(status as i64)
}

static CUBLAS: ToolkitLibrary = ToolkitLibrary::new(
    "cuBLAS",
    &["libcublas.so", "libcublas.so.13", "libcublas.so.12", "cublas64_13.dll", "cublas64_12.dll"],
);

impl HandleKind for Cublas {
    type Handle = CublasHandle;

    fn create(&self, context: &Context, _: usize) -> Result<CublasHandle> {
        if context.backend_name() != NAME {
            return Err(error!(Unsupported, "cuBLAS needs a CUDA context"));
        }
        CUBLAS.check_installed()?;
        let mut handle = std::ptr::null_mut();
        // SAFETY: the context is current.
        let create = || check("cublasCreate", unsafe { sys::cublasCreate_v2(&mut handle) });
        with_relaxed_capture_mode(|| catch_panic("loading cuBLAS", create))?;
        Ok(CublasHandle(handle as usize))
    }

    fn set_queue(&self, handle: &mut CublasHandle, queue: &Queue) -> Result<()> {
        // SAFETY: the handle is live, and the stream is of its context.
        check("cublasSetStream", unsafe {
            sys::cublasSetStream_v2(handle.raw(), queue.raw().0 as _)
        })
    }

    #[inline(always)]
    fn reset(&self, handle: &mut CublasHandle) -> Result<()> {
        let (raw, on_host) = (handle.raw(), sys::cublasPointerMode_t::CUBLAS_POINTER_MODE_HOST);
        // SAFETY: the handle is live, and these calls only store to it.
        unsafe {
            check("cublasSetPointerMode", sys::cublasSetPointerMode_v2(raw, on_host))?;
            check(
                "cublasSetMathMode",
                sys::cublasSetMathMode(raw, sys::cublasMath_t::CUBLAS_DEFAULT_MATH),
            )
        }
    }

    fn destroy(&self, handle: CublasHandle) -> Result<()> {
        with_relaxed_capture_mode(|| {
            // SAFETY: the handle is live, and is not used again.
            check("cublasDestroy", unsafe { sys::cublasDestroy_v2(handle.raw()) })
        })
    }
}
