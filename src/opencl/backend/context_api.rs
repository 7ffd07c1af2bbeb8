//! A context's devices, and the driver's functions for them.

use opencl_sys::*;

use super::api::{self, Api, Id, USM_EXTENSION, Usm, VariablePointer};
use crate::error::{Result, error};
use crate::limits;
use crate::placement::Placement;

/// What every part of the back end needs to call the driver.
pub(crate) struct ContextApi {
    pub api: Api,
    pub usm: Usm,
    pub variable_pointer: Option<VariablePointer>,
    pub context: Id,
    pub devices: Box<[Id]>,
    /// Every device is a CPU, whose addresses are the host's.
    pub is_cpu: bool,
    /// Every device is a CPU that runs a host function as a kernel.
    pub runs_host_functions: bool,
    /// The driver is PoCL 7.1, whose count of a context's references includes its objects: two for
    /// each allocation, and one for each queue and program.
    pub counts_objects: bool,
}

impl ContextApi {
    /// # Safety
    /// The context is live, and the devices are its own.
    pub(super) unsafe fn new(api: Api, context: Id, devices: &[Id]) -> Result<Self> {
        limits::check("the number of devices", devices.len(), limits::MAX_DEVICES)?;
        let is_repeated = |(index, device)| devices[..index].contains(device);
        if devices.is_empty() || devices.iter().enumerate().any(is_repeated) {
            return Err(error!(InvalidArgument, "a context needs devices that are distinct"));
        }
        let (query, mut is_cpu, mut runs_natives) = (api.clGetDeviceInfo, true, true);
        // SAFETY: the caller's promise.
        unsafe {
            for (index, &device) in devices.iter().enumerate() {
                check_device(&api, device).map_err(|error| error.on_device(index))?;
                let flags = |name| api::value::<u64>(query, device, name);
                is_cpu &= flags(CL_DEVICE_TYPE)? & CL_DEVICE_TYPE_CPU != 0;
                runs_natives &=
                    flags(CL_DEVICE_EXECUTION_CAPABILITIES)? & CL_EXEC_NATIVE_KERNEL != 0;
            }
            let platform = api::value(query, devices[0], CL_DEVICE_PLATFORM)?;
            let (usm, variable_pointer) = api.extensions(platform)?;
            let runs_host_functions = is_cpu && runs_natives;
            let get_text = |name| api::list(query, devices[0], name).map(|it| api::text(&it));
            let counts_objects = get_text(CL_DRIVER_VERSION)? == "7.1"
                && get_text(CL_DEVICE_VERSION)?.contains("PoCL");
            Ok(Self {
                api,
                usm,
                variable_pointer,
                context,
                devices: devices.into(),
                is_cpu,
                runs_host_functions,
                counts_objects,
            })
        }
    }

    /// The index of a live queue's device.
    pub unsafe fn device_of(&self, queue: Id) -> Result<usize> {
        // SAFETY: the caller's promise.
        let device = unsafe { api::value(self.api.clGetCommandQueueInfo, queue, CL_QUEUE_DEVICE)? };
        self.devices.iter().position(|&each| each == device).ok_or_else(|| {
            error!(WrongContext, "the queue's device is not one that the context was attached with")
        })
    }

    pub unsafe fn is_in_order(&self, queue: Id) -> Result<bool> {
        // SAFETY: the caller passes a live queue.
        let flags: u64 =
            unsafe { api::value(self.api.clGetCommandQueueInfo, queue, CL_QUEUE_PROPERTIES)? };
        Ok(flags & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE == 0)
    }

    /// Makes a queue with these `CL_QUEUE_PROPERTIES`.
    pub fn create_queue(&self, device: usize, flags: u64) -> Result<Id> {
        let (properties, device) = ([CL_QUEUE_PROPERTIES.into(), flags, 0], self.devices[device]);
        // SAFETY: the context and its devices are live, and the list ends in a zero.
        unsafe {
            api::create!(
                self.api,
                clCreateCommandQueueWithProperties(self.context, device, properties.as_ptr())
            )
        }
    }
}

/// Tells whether a live device has this kind of unified shared memory.
pub(super) unsafe fn has_memory(api: &Api, device: Id, placement: Placement) -> Result<bool> {
    let capabilities = match placement {
        Placement::Device => CL_DEVICE_DEVICE_MEM_CAPABILITIES_INTEL,
        Placement::PinnedHost => CL_DEVICE_HOST_MEM_CAPABILITIES_INTEL,
        Placement::Shared => CL_DEVICE_SINGLE_DEVICE_SHARED_MEM_CAPABILITIES_INTEL,
    };
    // SAFETY: the caller's promise.
    Ok(unsafe { api::value::<u64>(api.clGetDeviceInfo, device, capabilities) }? != 0)
}

/// Fails unless a live device has what the back end needs.
pub(crate) unsafe fn check_device(api: &Api, device: Id) -> Result<()> {
    // SAFETY: the caller's promise.
    let text =
        |name| unsafe { api::list(api.clGetDeviceInfo, device, name) }.map(|it| api::text(&it));
    if !text(CL_DEVICE_EXTENSIONS)?.split(' ').any(|each| each == USM_EXTENSION) {
        let name = text(CL_DEVICE_NAME)?;
        return Err(error!(Unsupported, "the OpenCL device {name:?} lacks {USM_EXTENSION}"));
    }
    Ok(())
}
