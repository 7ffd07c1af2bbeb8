//! Finding devices, for applications that have no OpenCL code of their own.

use std::ptr::null_mut;
use std::sync::Arc;

use opencl_sys::*;

use crate::error::error;
use crate::opencl::backend::api::{self, Id, api, check};
use crate::opencl::backend::context_api::check_device;
use crate::sync::fork;
use crate::{Result, limits};

/// An OpenCL device or sub-device.
#[derive(Clone, Debug)]
pub struct Device(Arc<Reference>);

#[derive(Debug)]
struct Reference(Id);

impl Drop for Reference {
    fn drop(&mut self) {
        if let Ok(api) = api() {
            // SAFETY: a sub-device's reference is ours, and a root device ignores this.
            unsafe { (api.clReleaseDevice)(self.0) };
        }
    }
}

/// Runs a call twice: for the number of objects, and for the objects.
fn objects(name: &str, call: impl Fn(u32, *mut Id, *mut u32) -> cl_int) -> Result<Vec<Id>> {
    let mut count = 0;
    match call(0, null_mut(), &mut count) {
        CL_DEVICE_NOT_FOUND | CL_PLATFORM_NOT_FOUND_KHR => return Ok(Vec::new()),
        status => check(name, status)?,
    }
    let mut objects = vec![Id::NULL; count as usize];
    if count > 0 {
        check(name, call(count, objects.as_mut_ptr(), null_mut()))?;
    }
    Ok(objects)
}

impl Device {
    /// Lists the devices of every platform, usable or not.
    pub fn all() -> Result<Vec<Self>> {
        let (api, mut devices) = (api()?, Vec::new());
        fork::watch();
        // Some drivers start up in these calls, and show a second thread no devices meanwhile.
        static ONE_AT_A_TIME: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock();
        // SAFETY: `objects` passes room for as many as it asks for.
        let platforms = |count, to, found| unsafe { (api.clGetPlatformIDs)(count, to, found) };
        for platform in objects("clGetPlatformIDs", platforms)? {
            // SAFETY: as above, and platforms never end.
            devices.extend(objects("clGetDeviceIDs", |count, to, found| unsafe {
                (api.clGetDeviceIDs)(platform, CL_DEVICE_TYPE_ALL, count, to, found)
            })?);
        }
        Ok(devices.into_iter().map(Self::new).collect())
    }

    /// Finds the first device that the back end can use, or tells what the first one lacks.
    pub fn first() -> Result<Self> {
        let (api, mut refusal) = (api()?, None);
        for device in Self::all()? {
            // SAFETY: the device is live.
            match unsafe { check_device(api, device.id()) } {
                Ok(()) => return Ok(device),
                Err(error) => refusal = refusal.or(Some(error)),
            }
        }
        Err(refusal.unwrap_or_else(|| error!(DriverMissing, "there is no OpenCL device")))
    }

    /// Makes `count` sub-devices with equal shares of the compute units.
    pub fn split(&self, count: usize) -> Result<Vec<Self>> {
        limits::check("the number of devices", count, limits::MAX_DEVICES)?;
        let (api, most) = (api()?, self.max_sub_devices()?);
        if count == 0 || count > most {
            return Err(error!(
                Unsupported,
                "the device has up to {most} sub-devices, not {count}"
            ));
        }
        // SAFETY: the device is live.
        let units: u32 =
            unsafe { api::value(api.clGetDeviceInfo, self.id(), CL_DEVICE_MAX_COMPUTE_UNITS)? };
        let how = [CL_DEVICE_PARTITION_EQUALLY, (units as usize / count) as isize, 0];
        // SAFETY: as above, the list ends in a zero, and `objects` passes the room that it states.
        let parts = objects("clCreateSubDevices", |room, to, found| unsafe {
            (api.clCreateSubDevices)(self.id(), how.as_ptr(), room, to, found)
        })?;
        let mut parts: Vec<_> = parts.into_iter().map(Self::new).collect();
        parts.truncate(count);
        Ok(parts)
    }

    /// The name that the driver gives the device.
    pub fn name(&self) -> Result<String> {
        self.text(CL_DEVICE_NAME)
    }

    /// The native handle, valid as long as this value.
    pub fn raw(&self) -> cl_device_id {
        self.id().raw()
    }

    pub(crate) fn text(&self, name: cl_device_info) -> Result<String> {
        // SAFETY: the device is live.
        Ok(api::text(&unsafe { api::list(api()?.clGetDeviceInfo, self.id(), name)? }))
    }

    pub(super) fn platform(&self) -> Result<Id> {
        // SAFETY: the device is live.
        unsafe { api::value(api()?.clGetDeviceInfo, self.id(), CL_DEVICE_PLATFORM) }
    }

    pub(crate) fn max_sub_devices(&self) -> Result<usize> {
        let query = api()?.clGetDeviceInfo;
        // SAFETY: the device is live.
        let most: u32 =
            unsafe { api::value(query, self.id(), CL_DEVICE_PARTITION_MAX_SUB_DEVICES)? };
        Ok(most as usize)
    }

    pub(super) fn id(&self) -> Id {
        self.0.0
    }

    fn new(id: Id) -> Self {
        Self(Arc::new(Reference(id)))
    }
}
