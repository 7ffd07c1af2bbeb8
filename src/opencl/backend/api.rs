//! Loading OpenCL at run time, and turning its status codes into errors.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use bytemuck::Pod;
use opencl_sys::*;

use crate::error::error;
use crate::sync::fork;
use crate::{Error, ErrorKind, Result};

pub(crate) const USM_EXTENSION: &str = "cl_intel_unified_shared_memory";
pub(super) const VARIABLE_POINTER: &CStr = c"clGetDeviceGlobalVariablePointerINTEL";

/// Any OpenCL object. It has a pointer's layout, and every call that we share one for is thread-safe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub(crate) struct Id(pub usize);

impl Id {
    pub const NULL: Self = Self(0);

    pub fn of(raw: *mut c_void) -> Self {
        Self(raw as usize)
    }

    pub fn raw(self) -> *mut c_void {
        self.0 as *mut c_void
    }
}

/// The length and the start of a wait list, and null or where the command's event goes.
pub(crate) type Events = (cl_uint, *const Id, *mut Id);

pub(crate) const NO_EVENTS: Events = (0, std::ptr::null(), null_mut());

type Status = *mut cl_int;
/// A callback that we never pass.
type Unused = *const c_void;
pub(crate) type Query = unsafe extern "C" fn(Id, cl_uint, usize, *mut c_void, *mut usize) -> cl_int;
pub(super) type VariablePointer =
    unsafe extern "C" fn(Id, Id, *const c_char, *mut usize, *mut u64) -> cl_int;

macro_rules! functions {
    ($(#[$doc:meta])* $table:ident { $($name:ident($($argument:ty),*) -> $output:ty;)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        #[allow(non_snake_case, dead_code, reason = "OpenCL's names; some serve only the tests")]
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $output,)*
        }

        impl $table {
            /// Gives the name of the first function that `find` lacks.
            unsafe fn resolve(find: impl Fn(&CStr) -> *mut c_void) -> Result<Self, &'static str> {
                Ok(Self {$($name: {
                    let name = concat!(stringify!($name), "\0").as_bytes();
                    let found = find(CStr::from_bytes_with_nul(name).unwrap_or_default());
                    type Found = Option<unsafe extern "C" fn($($argument),*) -> $output>;
                    // SAFETY: the caller's `find` gives null or the function of that name.
                    let found = unsafe { std::mem::transmute::<*mut c_void, Found>(found) };
                    found.ok_or(stringify!($name))?
                },)*})
            }
        }
    };
}

functions! {
    /// The functions of OpenCL 2.1 that the library calls.
    Api {
        clGetPlatformIDs(cl_uint, *mut Id, *mut cl_uint) -> cl_int;
        clGetExtensionFunctionAddressForPlatform(Id, *const c_char) -> *mut c_void;
        clGetDeviceIDs(Id, cl_device_type, cl_uint, *mut Id, *mut cl_uint) -> cl_int;
        clGetDeviceInfo(Id, cl_uint, usize, *mut c_void, *mut usize) -> cl_int;
        clCreateSubDevices(Id, *const isize, cl_uint, *mut Id, *mut cl_uint) -> cl_int;
        clRetainDevice(Id) -> cl_int;
        clReleaseDevice(Id) -> cl_int;
        clCreateContext(Unused, cl_uint, *const Id, Unused, Unused, Status) -> Id;
        clGetContextInfo(Id, cl_uint, usize, *mut c_void, *mut usize) -> cl_int;
        clRetainContext(Id) -> cl_int;
        clReleaseContext(Id) -> cl_int;
        clCreateCommandQueueWithProperties(Id, Id, *const u64, Status) -> Id;
        clGetCommandQueueInfo(Id, cl_uint, usize, *mut c_void, *mut usize) -> cl_int;
        clRetainCommandQueue(Id) -> cl_int;
        clReleaseCommandQueue(Id) -> cl_int;
        clFlush(Id) -> cl_int;
        clFinish(Id) -> cl_int;
        clEnqueueMarkerWithWaitList(Id, cl_uint, *const Id, *mut Id) -> cl_int;
        clEnqueueBarrierWithWaitList(Id, cl_uint, *const Id, *mut Id) -> cl_int;
        clCreateUserEvent(Id, Status) -> Id;
        clSetUserEventStatus(Id, cl_int) -> cl_int;
        clGetEventInfo(Id, cl_uint, usize, *mut c_void, *mut usize) -> cl_int;
        clWaitForEvents(cl_uint, *const Id) -> cl_int;
        clReleaseEvent(Id) -> cl_int;
        clCreateProgramWithSource(Id, cl_uint, *const *const u8, *const usize, Status) -> Id;
        clCreateProgramWithIL(Id, *const u8, usize, Status) -> Id;
        clBuildProgram(Id, cl_uint, *const Id, *const c_char, Unused, Unused) -> cl_int;
        clGetProgramInfo(Id, cl_uint, usize, *mut c_void, *mut usize) -> cl_int;
        clGetProgramBuildInfo(Id, Id, cl_uint, usize, *mut c_void, *mut usize) -> cl_int;
        clRetainProgram(Id) -> cl_int;
        clReleaseProgram(Id) -> cl_int;
        clCreateKernel(Id, *const c_char, Status) -> Id;
        clGetKernelInfo(Id, cl_uint, usize, *mut c_void, *mut usize) -> cl_int;
        clSetKernelArg(Id, cl_uint, usize, *const u8) -> cl_int;
        clSetKernelExecInfo(Id, cl_uint, usize, *const cl_bool) -> cl_int;
        clReleaseKernel(Id) -> cl_int;
        clEnqueueNDRangeKernel(
            Id, Id, cl_uint, Unused, *const usize, *const usize, cl_uint, *const Id, *mut Id
        ) -> cl_int;
        clEnqueueNativeKernel(
            Id, unsafe extern "C" fn(*const u8), *const u8, usize, cl_uint, Unused, Unused,
            cl_uint, *const Id, *mut Id
        ) -> cl_int;
    }
}

functions! {
    /// One platform's functions of [`USM_EXTENSION`].
    Usm {
        clDeviceMemAllocINTEL(Id, Id, Unused, usize, cl_uint, Status) -> u64;
        clSharedMemAllocINTEL(Id, Id, Unused, usize, cl_uint, Status) -> u64;
        clHostMemAllocINTEL(Id, Unused, usize, cl_uint, Status) -> u64;
        clMemFreeINTEL(Id, u64) -> cl_int;
        clEnqueueMemcpyINTEL(Id, cl_bool, u64, u64, usize, cl_uint, *const Id, *mut Id) -> cl_int;
        clEnqueueMemFillINTEL(Id, u64, *const u8, usize, usize, cl_uint, *const Id, *mut Id) -> cl_int;
        clSetKernelArgMemPointerINTEL(Id, cl_uint, u64) -> cl_int;
    }
}

/// Calls a function that returns its status. Use it inside an `unsafe` block.
macro_rules! call {
    ($table:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $crate::opencl::backend::api::check(
            stringify!($function),
            ($table.$function)($($argument),*),
        )
    };
}

/// Calls a function that returns an object and stores its status in a last argument.
macro_rules! create {
    ($table:expr, $function:ident($($argument:expr),* $(,)?)) => {{
        let mut status = 0;
        let object = ($table.$function)($($argument,)* &mut status);
        $crate::opencl::backend::api::check(stringify!($function), status).map(|()| object)
    }};
}
pub(crate) use {call, create};

/// Loads the ICD loader, once.
pub(crate) fn api() -> Result<&'static Api> {
    static LOADED: OnceLock<Result<(Api, libloading::Library)>> = OnceLock::new();
    fork::check()?;
    LOADED.get_or_init(open).as_ref().map(|(api, _)| api).map_err(Clone::clone)
}

fn open() -> Result<(Api, libloading::Library)> {
    let name = if cfg!(windows) { "OpenCL.dll" } else { "libOpenCL.so.1" };
    // SAFETY: this is the OpenCL loader, which is never unloaded, and the types are its header's.
    unsafe {
        let library = libloading::Library::new(name)
            .map_err(|_| error!(DriverMissing, "no OpenCL driver: {name} cannot be loaded"))?;
        let find = |name: &CStr| library.get::<*mut c_void>(name).map_or(null_mut(), |it| *it);
        let api = Api::resolve(find)
            .map_err(|missing| error!(DriverMissing, "{name} is too old: it has no {missing}"))?;
        Ok((api, library))
    }
}

impl Api {
    /// Finds the extension functions of a live platform.
    pub(super) unsafe fn extensions(&self, platform: Id) -> Result<(Usm, Option<VariablePointer>)> {
        // SAFETY: the caller's promise, and the types are those that Intel's extensions state.
        unsafe {
            let find = |name: &CStr| {
                (self.clGetExtensionFunctionAddressForPlatform)(platform, name.as_ptr())
            };
            let usm = Usm::resolve(find).map_err(|missing| {
                error!(Unsupported, "the OpenCL platform lacks {missing} of {USM_EXTENSION}")
            })?;
            let by_name = find(VARIABLE_POINTER);
            Ok((usm, std::mem::transmute::<*mut c_void, Option<VariablePointer>>(by_name)))
        }
    }
}

/// Asks for one value of a live object.
pub(crate) unsafe fn value<T: Pod>(query: Query, object: Id, name: cl_uint) -> Result<T> {
    let mut value = T::zeroed();
    // SAFETY: the caller's promise, and the driver writes no more than the size given.
    let status =
        unsafe { query(object, name, size_of::<T>(), (&raw mut value).cast(), null_mut()) };
    check("a query of an object", status).map(|()| value)
}

/// Asks for a list or a text of a live object.
pub(crate) unsafe fn list<T: Pod>(query: Query, object: Id, name: cl_uint) -> Result<Vec<T>> {
    // SAFETY: the caller's promise.
    sized(|size, to, needed| unsafe { query(object, name, size, to, needed) })
}

/// Runs a query twice: for its size, and for its value.
pub(super) fn sized<T: Pod>(
    query: impl Fn(usize, *mut c_void, *mut usize) -> cl_int,
) -> Result<Vec<T>> {
    let mut bytes = 0;
    check("a query of an object", query(0, null_mut(), &mut bytes))?;
    let mut values = vec![T::zeroed(); bytes.div_ceil(size_of::<T>())];
    if bytes > 0 {
        check("a query of an object", query(bytes, values.as_mut_ptr().cast(), null_mut()))?;
    }
    Ok(values)
}

pub(crate) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').trim().to_owned()
}

#[inline]
pub(crate) fn check(call: &str, status: cl_int) -> Result<()> {
    if status == CL_SUCCESS { Ok(()) } else { Err(failure(call, status)) }
}

#[cold]
pub(crate) fn failure(call: &str, status: cl_int) -> Error {
    macro_rules! known {
        ($($kind:ident: $($code:ident)|+,)*) => {
            match status {
                $($($code => (ErrorKind::$kind, concat!(" (", stringify!($code), ")")),)+)*
                _ => (ErrorKind::Driver, ""),
            }
        };
    }
    let (mut kind, name) = known! {
        OutOfMemory: CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_OUT_OF_HOST_MEMORY
            | CL_INVALID_BUFFER_SIZE,
        DriverMissing: CL_PLATFORM_NOT_FOUND_KHR | CL_DEVICE_NOT_FOUND | CL_DEVICE_NOT_AVAILABLE,
        MalformedImage: CL_BUILD_PROGRAM_FAILURE | CL_INVALID_BINARY,
        Unsupported: CL_COMPILER_NOT_AVAILABLE | CL_DEVICE_PARTITION_FAILED,
        DeviceFault: CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST,
        InvalidArgument: CL_INVALID_BUILD_OPTIONS | CL_INVALID_PROGRAM_EXECUTABLE
            | CL_INVALID_ARG_SIZE | CL_INVALID_ARG_VALUE | CL_INVALID_WORK_GROUP_SIZE
            | CL_INVALID_WORK_ITEM_SIZE | CL_INVALID_GLOBAL_WORK_SIZE,
        Driver: CL_INVALID_VALUE | CL_INVALID_OPERATION | CL_INVALID_DEVICE | CL_INVALID_CONTEXT
            | CL_INVALID_COMMAND_QUEUE | CL_INVALID_PROGRAM | CL_OUT_OF_RESOURCES,
    };
    // Intel's GPU driver also reports a hang with this status, from the calls that wait for work.
    match (status, call) {
        (CL_OUT_OF_RESOURCES, "clWaitForEvents" | "clFinish" | "clFlush") => {
            kind = ErrorKind::DeviceFault
        }
        (CL_OUT_OF_RESOURCES, _) if call.ends_with("MemAllocINTEL") => {
            kind = ErrorKind::OutOfMemory
        }
        _ => {}
    }
    Error::new(kind, format!("{call} failed with OpenCL error {status}{name}"))
        .with_driver_code(status.into())
}
