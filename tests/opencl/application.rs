//! An application that calls OpenCL by itself.

use std::cell::RefCell;
use std::ffi::{CStr, c_void};
use std::ptr::{null, null_mut};
use std::sync::{LazyLock, mpsc};
use std::time::Duration;

use device_global::Result;
use device_global::opencl::{self, Device, NativeContext};

type Handle = *mut c_void;

static LOADER: LazyLock<libloading::Library> =
    LazyLock::new(|| unsafe { libloading::Library::new("libOpenCL.so.1") }.unwrap());

/// Calls a function whose parameters have the types of the arguments.
macro_rules! cl {
    ($name:ident($($argument:expr),*) -> $output:ty) => {
        unsafe {
            let function = LOADER.get::<unsafe extern "C" fn($(cl!(@infer $argument)),*) -> $output>(stringify!($name));
            function.unwrap()($($argument),*)
        }
    };
    ($name:ident($($argument:expr),*)) => {
        assert_eq!(cl!($name($($argument),*) -> i32), 0, stringify!($name))
    };
    (@infer $argument:expr) => { _ };
}

const NONE: *const c_void = null();

pub struct Application {
    pub context: Handle,
    devices: Vec<Device>,
    queues: RefCell<Vec<Handle>>,
    programs: RefCell<Vec<Handle>>,
}

impl Application {
    pub fn new(devices: &[Device]) -> Self {
        let raw: Vec<_> = devices.iter().map(Device::raw).collect();
        let context =
            cl!(clCreateContext(NONE, raw.len() as u32, raw.as_ptr(), NONE, NONE, NONE) -> Handle);
        let (queues, programs) = Default::default();
        Self { context, devices: devices.into(), queues, programs }
    }

    pub fn native(&self) -> Result<NativeContext> {
        let devices: Vec<_> = self.devices.iter().map(Device::raw).collect();
        unsafe {
            NativeContext::from_raw(self.context, if devices.len() > 1 { &devices } else { &[] })
        }
    }

    pub fn queue(&self, device: usize, out_of_order: bool) -> Handle {
        let (device, flags) = (self.devices[device].raw(), u64::from(out_of_order));
        let queue = cl!(clCreateCommandQueue(self.context, device, flags, NONE) -> Handle);
        // Intel's runtime can deadlock at the last release of an out-of-order queue.
        self.queues.borrow_mut().extend((!out_of_order).then_some(queue));
        queue
    }

    pub fn program(&self, source: &str) -> Handle {
        let (text, len) = (source.as_ptr(), source.len());
        let program =
            cl!(clCreateProgramWithSource(self.context, 1_u32, &text, &len, NONE) -> Handle);
        cl!(clBuildProgram(program, 0_u32, NONE, c"-cl-std=CL3.0".as_ptr(), NONE, NONE));
        self.programs.borrow_mut().push(program);
        program
    }

    pub fn launch(&self, queue: Handle, program: Handle, name: &CStr) {
        let kernel = cl!(clCreateKernel(program, name.as_ptr(), NONE) -> Handle);
        unsafe { opencl::allow_indirect_access(kernel) }.unwrap();
        cl!(clEnqueueNDRangeKernel(queue, kernel, 1_u32, NONE, &1_usize, NONE, 0_u32, NONE, NONE));
        cl!(clFlush(queue));
        cl!(clReleaseKernel(kernel));
    }

    /// Returns an event, and what completes and releases it.
    pub fn create_user_event(&self) -> (Handle, impl FnOnce()) {
        let event = cl!(clCreateUserEvent(self.context, NONE) -> Handle);
        (event, move || {
            cl!(clSetUserEventStatus(event, opencl_sys::CL_COMPLETE));
            cl!(clReleaseEvent(event));
        })
    }

    /// Holds a queue back until the result is called.
    pub fn stall(&self, queue: Handle) -> impl FnOnce() {
        let (event, complete) = self.create_user_event();
        cl!(clEnqueueBarrierWithWaitList(queue, 1_u32, &event, NONE));
        complete
    }

    pub fn has_function(&self, name: &CStr) -> bool {
        let (device, mut platform) = (self.devices[0].raw(), null_mut::<c_void>());
        cl!(clGetDeviceInfo(
            device,
            opencl_sys::CL_DEVICE_PLATFORM,
            8_usize,
            &raw mut platform,
            NONE
        ));
        !cl!(clGetExtensionFunctionAddressForPlatform(platform, name.as_ptr()) -> Handle).is_null()
    }
}

impl Drop for Application {
    fn drop(&mut self) {
        self.queues.take().into_iter().for_each(|queue| cl!(clReleaseCommandQueue(queue)));
        self.programs.take().into_iter().for_each(|program| cl!(clReleaseProgram(program)));
        cl!(clReleaseContext(self.context));
    }
}

/// Hears when the driver destroys a context.
pub fn watch(context: Handle) -> mpsc::Receiver<()> {
    extern "C" fn ended(_: Handle, sender: Box<mpsc::Sender<()>>) {
        sender.send(()).unwrap_or_default();
    }
    let (sender, receiver) = mpsc::channel();
    cl!(clSetContextDestructorCallback(context, ended as extern "C" fn(_, _), Box::new(sender)));
    receiver
}

/// A driver's own thread may be the last to let go.
pub fn expect_end(end: mpsc::Receiver<()>) {
    end.recv_timeout(Duration::from_secs(60)).expect("something keeps the context alive");
}
