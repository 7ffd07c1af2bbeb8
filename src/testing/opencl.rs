//! The first usable OpenCL device as a [`Platform`].

use std::fmt::Write;
use std::ptr::null_mut;

use opencl_sys::{CL_COMPLETE, CL_DEVICE_VERSION, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE};

use super::platform::begin_call;
use super::{Native, Platform, Program, Stall};
use crate::opencl::backend::NAME;
use crate::opencl::backend::api::{Id, call, create};
use crate::opencl::{Device, Module, NativeContext, RetainedQueue};
use crate::{Context, ContextBuilder, Image, Queue, Result};

/// The [first usable](Device::first) OpenCL device. A context of several devices is made of its
/// sub-devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenClPlatform {
    /// With in-order queues.
    InOrder,
    /// With out-of-order queues.
    OutOfOrder,
    /// With in-order queues, and copies made as on a device that is not a CPU.
    LikeGpu,
}

struct OpenClNative(NativeContext, OpenClPlatform);

impl OpenClPlatform {
    /// Gives a program as OpenCL C.
    pub fn compile(program: &Program) -> Module {
        let (mut source, mut cases) = (String::new(), String::new());
        for (number, (name, _)) in program.globals.iter().enumerate() {
            let _ = writeln!(source, "global uchar* {name};");
            let _ = writeln!(cases, "case {number}: return {name};");
        }
        for (number, (name, initial)) in (program.globals.len()..).zip(&program.variables) {
            let values = initial.iter().map(u8::to_string).collect::<Vec<_>>().join(", ");
            let _ = writeln!(
                source,
                "global uchar {name}[] __attribute__((aligned(16))) = {{{values}}};"
            );
            let _ = writeln!(cases, "case {number}: return {name};");
        }
        let value_of = "global uchar* value_of_(uint number_)";
        let kernels = include_str!("program.cl");
        let module = Module::new(format!(
            "{source}{value_of} {{\nswitch (number_) {{\n{cases}}}\nreturn 0;\n}}\n{kernels}"
        ));
        let module = program.globals.iter().fold(module, |it, (name, size)| it.global(name, *size));
        program.variables.iter().fold(module, |module, (name, _)| module.variable(name))
    }
}

impl Platform for OpenClPlatform {
    fn max_devices(&self) -> usize {
        Device::first()
            .and_then(|device| device.max_sub_devices())
            .map_or(1, |most| most.clamp(1, 4))
    }

    fn max_backlog(&self) -> usize {
        // A barrier on PoCL's out-of-order queue takes time in the square of the commands before it.
        let is_pocl = Device::first()
            .and_then(|device| device.text(CL_DEVICE_VERSION))
            .is_ok_and(|version| version.contains("PoCL"));
        if is_pocl && *self == Self::OutOfOrder { 2 } else { 100 }
    }

    fn native(&self, devices: usize) -> Result<Box<dyn Native>> {
        let device = Device::first()?;
        let devices = if devices == 1 { vec![device] } else { device.split(devices)? };
        Ok(Box::new(OpenClNative(NativeContext::new(&devices)?, *self)))
    }
}

// SAFETY: `program.cl` has the kernels of a `Program`.
unsafe impl Native for OpenClNative {
    fn builder(&self) -> Result<ContextBuilder> {
        let backend = match self.1 {
            OpenClPlatform::LikeGpu => self.0.backend().without_host_functions(),
            _ => self.0.backend(),
        };
        Ok(ContextBuilder::new(backend).keep_alive(self.0.clone()))
    }

    fn queue(&self, context: &Context, device: usize) -> Result<Queue> {
        if self.1 != OpenClPlatform::OutOfOrder {
            return context.create_queue(device);
        }
        context.state().driver.check_device(device)?;
        let queue = self.0.calls().create_queue(device, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE)?;
        let queue = RetainedQueue(self.0.clone(), queue);
        // SAFETY: we hold the queue.
        unsafe { context.opencl_queue(queue.1.raw()) }
    }

    fn load(&self, context: &Context, program: &Program) -> Result<Image> {
        program.load(context, OpenClPlatform::compile(program))
    }

    fn stall(&self, queue: &Queue) -> Result<Stall> {
        let _call = begin_call(queue.context(), NAME, self.0.raw().addr())?;
        let (native, calls, queue) = (self.0.clone(), self.0.calls(), Id(queue.raw().0));
        // SAFETY: the context and the queue are live, and `native` keeps the context for the event.
        unsafe {
            let event = create!(calls.api, clCreateUserEvent(calls.context))?;
            let stall = Stall::new(move || {
                (native.calls().api.clSetUserEventStatus)(event, CL_COMPLETE);
                (native.calls().api.clReleaseEvent)(event);
            });
            call!(calls.api, clEnqueueBarrierWithWaitList(queue, 1, &event, null_mut()))?;
            Ok(stall)
        }
    }
}
