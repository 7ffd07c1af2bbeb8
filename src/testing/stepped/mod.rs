//! A back end with no threads, whose work runs only when a test says so.

mod backend;
mod driver;
mod machine;
mod memory;
mod work;

use std::sync::Arc;

use parking_lot::Mutex;

use self::backend::SteppedBackend;
pub use self::driver::SteppedPlatform;
use self::machine::{Job, Order, Recording};
use super::platform::begin_call;
use super::{Adapted, Graph, HostPlatform, Native, Platform, Program, Stall};
use crate::backend::{Backend, Code, Info, NativeQueue, RawQueue};
use crate::error::error;
use crate::{Context, ContextBuilder, Image, Manifest, Queue, Result, Source};

impl Platform for SteppedPlatform {
    fn max_devices(&self) -> usize {
        4
    }

    fn native(&self, devices: usize) -> Result<Box<dyn Native>> {
        let owner = Arc::new(Owner(SteppedBackend::new(self, devices)));
        Ok(Box::new(SteppedNative { owner, platform: self.clone() }))
    }

    fn stepped(&self) -> Option<&SteppedPlatform> {
        Some(self)
    }
}

/// Ends the context when the application's last handle goes.
struct Owner(SteppedBackend);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.end();
    }
}

struct SteppedNative {
    owner: Arc<Owner>,
    platform: SteppedPlatform,
}

/// A queue that the application owns.
struct OwnQueue(SteppedBackend, usize);

impl Drop for OwnQueue {
    fn drop(&mut self) {
        // An error is a violation, or says that the context has stopped.
        drop(self.0.anywhere(|machine, context| machine.queues.remove(Some(context), self.1)));
    }
}

struct Compiled<'a>(&'a Program);

impl Source for Compiled<'_> {
    fn code(&self) -> Code<'_> {
        Code::Object(self.0)
    }

    fn manifest(&self) -> Result<Manifest<'_>> {
        let globals = self.0.globals.iter();
        Ok(globals.fold(Manifest::new(), |manifest, (name, size)| manifest.slot(name, name, *size)))
    }
}

// SAFETY: the stepped machine checks every access.
unsafe impl Native for SteppedNative {
    fn builder(&self) -> Result<ContextBuilder> {
        let builder = ContextBuilder::new(self.owner.0.clone()).keep_alive(self.owner.clone());
        let owner = Arc::downgrade(&self.owner);
        Ok(builder
            .find_owner_with(move || owner.upgrade())
            .wrap(|backend| Adapted::with_profile(backend, self.platform.profile)))
    }

    fn queue(&self, context: &Context, device: usize) -> Result<Queue> {
        let (backend, in_order) = (&self.owner.0, self.platform.profile != HostPlatform::Minimal);
        if in_order {
            return context.create_queue(device);
        }
        let Info { name, handle, .. } = backend.info();
        let _call = begin_call(context, name, handle)?;
        let queue = machine::Queue::new(device, in_order);
        let raw = backend.anywhere(|machine, context| Ok(machine.queues.insert(context, queue)))?;
        let native = NativeQueue { in_order, ..NativeQueue::new(RawQueue(raw), device) };
        // SAFETY: the queue is as described, and its owner keeps it.
        unsafe { context.adopt_owned_queue(native, Some(Box::new(OwnQueue(backend.clone(), raw)))) }
    }

    fn load(&self, context: &Context, program: &Program) -> Result<Image> {
        program.load(context, Compiled(program))
    }

    fn stall(&self, queue: &Queue) -> Result<Stall> {
        let ticket = self.owner.0.anywhere(|machine, context| {
            let ticket =
                machine.enqueue(context, queue.raw().0, Order::Barrier(0), Job::NOTHING)?;
            machine.pending.entry(ticket).and_modify(|stall| stall.is_stalled = true);
            Ok(ticket)
        })?;
        let platform = self.platform.clone();
        Ok(Stall::new(move || {
            platform.lock().pending.entry(ticket).and_modify(|stall| stall.is_stalled = false);
            platform.shared.unstalled.notify_all();
        }))
    }

    unsafe fn reset(&self) -> Result<()> {
        self.owner.0.end();
        Ok(())
    }

    fn capture(&self, queue: &Queue, record: &mut dyn FnMut()) -> Result<Box<dyn Graph>> {
        if self.platform.profile == HostPlatform::Minimal {
            return Err(error!(Unsupported, "this back end has no graphs"));
        }
        let (backend, queue) = (&self.owner.0, queue.raw().0);
        backend.anywhere(|machine, context| {
            machine.running_queue(context, queue)?.capture = Some(Recording::default());
            Ok(())
        })?;
        record();
        let Recording { jobs, kept } = backend.anywhere(|machine, context| {
            Ok(machine.queues.get(Some(context), queue)?.capture.take().unwrap_or_default())
        })?;
        let kept = Arc::new(Mutex::new(kept));
        Ok(Box::new(SteppedGraph { owner: self.owner.clone(), jobs, kept }))
    }
}

struct SteppedGraph {
    owner: Arc<Owner>,
    jobs: Vec<Job>,
    /// Shared with the replays that are still queued.
    kept: Arc<Mutex<Vec<Box<dyn Send>>>>,
}

impl Graph for SteppedGraph {
    fn replay(&self, queue: &Queue) -> Result<()> {
        self.owner.0.anywhere(|machine, context| {
            machine.running_queue(context, queue.raw().0)?;
            for job in &self.jobs {
                if !job.uses.iter().all(|&id| machine.memory.holds(id)) {
                    return Err("a graph uses memory or a module that was released".into());
                }
                let ticket = machine.enqueue(context, queue.raw().0, Order::Free, job.clone())?;
                machine.kept.push((ticket, Box::new(self.kept.clone())));
            }
            Ok(())
        })
    }
}
