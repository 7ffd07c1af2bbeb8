//! A kernel on each device of a context.

use std::ffi::CStr;
use std::ptr::null;
use std::sync::Arc;

use opencl_sys::*;
use parking_lot::Mutex;

use super::api::{self, Api, Events, Id, call, create};
use super::context_api::{ContextApi, has_memory};
use crate::backend::Argument;
use crate::error::error;
use crate::{LaunchConfig, Placement, Result};

pub(super) const ONE_THREAD: LaunchConfig =
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };

pub(super) struct Kernel {
    calls: Arc<ContextApi>,
    /// By device. Arguments are a kernel's own state, so launches take turns.
    handles: Vec<Mutex<Id>>,
    parameters: usize,
}

/// Lets a live kernel reach memory through a slot. A GPU maps only its arguments otherwise.
pub(crate) unsafe fn allow_indirect_access(api: &Api, kernel: Id) -> Result<()> {
    // SAFETY: the caller's promise, and each flag takes one `cl_bool`.
    unsafe {
        let context = api::value(api.clGetKernelInfo, kernel, CL_KERNEL_CONTEXT)?;
        let devices = api::list::<Id>(api.clGetContextInfo, context, CL_CONTEXT_DEVICES)?;
        for (placement, flag) in [
            (Placement::Device, CL_KERNEL_EXEC_INFO_INDIRECT_DEVICE_ACCESS_INTEL),
            (Placement::PinnedHost, CL_KERNEL_EXEC_INFO_INDIRECT_HOST_ACCESS_INTEL),
            (Placement::Shared, CL_KERNEL_EXEC_INFO_INDIRECT_SHARED_ACCESS_INTEL),
        ] {
            // A driver may refuse the flag for a kind of memory that it lacks.
            if devices.iter().any(|&device| has_memory(api, device, placement) != Ok(false)) {
                call!(api, clSetKernelExecInfo(kernel, flag, size_of::<cl_bool>(), &CL_TRUE))?;
            }
        }
    }
    Ok(())
}

impl Kernel {
    /// # Safety
    /// The programs are live, one for each device.
    pub unsafe fn find(
        calls: &Arc<ContextApi>,
        programs: &[Id],
        name: &CStr,
    ) -> Result<Option<Self>> {
        let (api, mut kernel) =
            (&calls.api, Self { calls: calls.clone(), handles: Vec::new(), parameters: 0 });
        for &program in programs {
            // SAFETY: the caller's promise.
            unsafe {
                let handle = match create!(api, clCreateKernel(program, name.as_ptr())) {
                    Err(error) if error.driver_code() == Some(CL_INVALID_KERNEL_NAME.into()) => {
                        return Ok(None);
                    }
                    handle => handle?,
                };
                kernel.handles.push(Mutex::new(handle));
                allow_indirect_access(api, handle)?;
                let count: cl_uint = api::value(api.clGetKernelInfo, handle, CL_KERNEL_NUM_ARGS)?;
                kernel.parameters = count as usize;
            }
        }
        Ok(Some(kernel))
    }

    /// Enqueues the kernel. Shared memory, if any, is a last `local` argument.
    ///
    /// # Safety
    /// The queue is a live one of the context, and the arguments are the kernel's.
    pub unsafe fn launch(
        &self,
        queue: Id,
        config: &LaunchConfig,
        arguments: &[Argument<'_>],
        (wait_count, wait_list, end): Events,
    ) -> Result<()> {
        let ContextApi { api, usm, .. } = &*self.calls;
        let LaunchConfig { grid_dim, block_dim, shared_mem_bytes } = *config;
        let (given, taken) = (arguments.len() + usize::from(shared_mem_bytes > 0), self.parameters);
        // The driver would fill a gap with an earlier launch's argument.
        if given != taken {
            return Err(error!(InvalidArgument, "the kernel takes {taken} arguments, not {given}"));
        }
        let widen = |sizes| <[u32; 3]>::from(sizes).map(|size| size as usize);
        let (groups, local) = (widen(grid_dim), widen(block_dim));
        let global: [usize; 3] = std::array::from_fn(|axis| groups[axis] * local[axis]);
        if global.contains(&0) {
            return Err(error!(InvalidArgument, "a dimension of the launch is 0"));
        }
        let axes = 1 + global.iter().rposition(|&size| size > 1).unwrap_or(0) as cl_uint;
        // SAFETY: the caller's promise, and the lock keeps the arguments ours until the enqueue.
        unsafe {
            let device = if self.handles.len() == 1 { 0 } else { self.calls.device_of(queue)? };
            let kernel = self.handles[device].lock();
            for (index, argument) in (0..).zip(arguments) {
                match *argument {
                    Argument::Value(bytes) => {
                        call!(api, clSetKernelArg(*kernel, index, bytes.len(), bytes.as_ptr()))?
                    }
                    Argument::Address(address) => {
                        call!(usm, clSetKernelArgMemPointerINTEL(*kernel, index, address))?
                    }
                }
            }
            if shared_mem_bytes > 0 {
                let last = arguments.len() as cl_uint;
                call!(api, clSetKernelArg(*kernel, last, shared_mem_bytes as usize, null()))?;
            }
            let (global, local) = (global.as_ptr(), local.as_ptr());
            call!(
                api,
                clEnqueueNDRangeKernel(
                    queue,
                    *kernel,
                    axes,
                    null(),
                    global,
                    local,
                    wait_count,
                    wait_list,
                    end
                )
            )
        }
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        for handle in &mut self.handles {
            // SAFETY: the kernel is ours, and the driver keeps it for launches in flight.
            unsafe { (self.calls.api.clReleaseKernel)(*handle.get_mut()) };
        }
    }
}
