//! The host back end as a [`Platform`].

use std::sync::Arc;

use super::{Adapted, HostPlatform, Native, Platform, Program, Stall};
use crate::backend::NativeQueue;
use crate::host::{self, Cells, Invocation, Module, NativeContext};
use crate::{Context, ContextBuilder, Image, Queue, Result};

struct HostNative(NativeContext, HostPlatform);

impl Platform for HostPlatform {
    fn max_devices(&self) -> usize {
        4
    }

    fn native(&self, devices: usize) -> Result<Box<dyn Native>> {
        Ok(Box::new(HostNative(NativeContext::new(devices), *self)))
    }
}

// SAFETY: a host kernel checks every access.
unsafe impl Native for HostNative {
    fn builder(&self) -> Result<ContextBuilder> {
        Ok(host::builder(&self.0).wrap(|backend| Adapted::with_profile(backend, self.1)))
    }

    fn queue(&self, context: &Context, device: usize) -> Result<Queue> {
        let pooled = context.create_queue(device)?;
        if self.1 != HostPlatform::Minimal {
            return Ok(pooled);
        }
        let native = NativeQueue { in_order: false, ..NativeQueue::new(pooled.raw(), device) };
        // SAFETY: an in-order queue is a valid out-of-order one, and its owner keeps it.
        unsafe { context.adopt_owned_queue(native, Some(Box::new(pooled))) }
    }

    fn load(&self, context: &Context, program: &Program) -> Result<Image> {
        program.load(context, compile(program))
    }

    unsafe fn reset(&self) -> Result<()> {
        self.0.end();
        Ok(())
    }

    fn stall(&self, queue: &Queue) -> Result<Stall> {
        let (release, released) = std::sync::mpsc::channel::<()>();
        self.0.native().enqueue(queue.raw(), move || {
            released.recv().unwrap_or_default();
            Ok(())
        })?;
        Ok(Stall::new(move || drop(release)))
    }
}

fn compile(program: &Program) -> Module {
    fn symbol<E: bytemuck::Pod>(
        names: &[String],
        run: &Invocation,
        argument: usize,
    ) -> Result<Cells<E>> {
        run.global(&names[run.arg::<u32>(argument)? as usize])
    }
    let number = |run: &Invocation, argument| run.arg::<u32>(argument).map(|value| value as usize);
    let names: Arc<[String]> = program.symbols().map(Into::into).collect();
    let [add, copy, locate] = [(); 3].map(|()| names.clone());

    let module = program
        .globals
        .iter()
        .fold(Module::new(), |module, (name, size)| module.global(name, *size));
    let module = program
        .variables
        .iter()
        .fold(module, |module, (name, initial)| module.variable(name, initial.clone()));
    module
        .kernel("add", move |run| {
            let amount = std::num::Wrapping(run.arg::<u32>(2)?);
            symbol(&add, run, 0)?.add(number(run, 1)?, amount);
            Ok(())
        })
        .kernel("copy", move |run| {
            let source = symbol::<u8>(&copy, run, 2)?.to_vec();
            symbol(&copy, run, 0)?
                .write(number(run, 1)?, &source[number(run, 3)?..][..number(run, 4)?]);
            Ok(())
        })
        .kernel("locate", move |run| {
            symbol(&locate, run, 0)?.set(0, symbol::<u8>(&locate, run, 1)?.address());
            Ok(())
        })
        .kernel("fill", move |run| {
            let words = number(run, 1)?;
            run.at(run.arg(0)?, words)?.write(0, &vec![run.arg::<u32>(2)?; words]);
            Ok(())
        })
}
