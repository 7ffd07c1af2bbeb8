//! One `cl_context`: its identity, what it can do, and the objects that the library has in it.
//!
//! OpenCL keeps a context until its last allocation, queue, event and program have gone, so the
//! driver can never tell us of an end that our own objects prevent. Instead this file notices that
//! the application has let go, and releases those objects. Until then it holds one reference, so no
//! other context can get the address, and a later one at that address gets a new identity.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use hashbrown::{HashMap, HashSet};
use opencl_sys::*;
use parking_lot::Mutex;

use super::api::{self, Api, Id, call};
use super::context_api::ContextApi;
use super::program::Program;
use super::scatter::ScatterKernel;
use crate::Result;
use crate::backend::RawModule;
use crate::error::error;
use crate::sync::next_unique_id;

/// The contexts in use, by address. Leases are made, and ends decided, under this lock.
static KNOWN: Mutex<Vec<(Id, Weak<Native>)>> = Mutex::new(Vec::new());

pub(crate) struct Native {
    pub calls: Arc<ContextApi>,
    pub identity: u64,
    pub(super) objects: Mutex<Objects>,
    /// The library made the context, so its leases are the application's only references.
    is_ours: bool,
    leases: Mutex<usize>,
    ended: AtomicBool,
    released: AtomicBool,
}

/// What the library has made in the context and not yet released.
#[derive(Default)]
pub(super) struct Objects {
    pub allocations: HashSet<u64>,
    pub queues: HashSet<Id>,
    pub events: HashSet<Id>,
    pub programs: HashMap<Id, Arc<Program>>,
    pub scatter: Option<Arc<ScatterKernel>>,
    /// The application's queues, on a driver that counts objects. An allocation's last event keeps
    /// its queue there, so only a reference of our own makes the count known.
    adopted_queues: HashSet<Id>,
}

/// Stands for the application's own use of a context.
pub(crate) struct Lease(pub Arc<Native>);

impl Native {
    #[inline]
    pub fn is_alive(&self) -> bool {
        !self.ended.load(Ordering::Acquire)
    }

    pub fn program(&self, module: RawModule) -> Result<Arc<Program>> {
        self.objects.lock().programs.get(&Id(module.0)).cloned().ok_or_else(|| {
            error!(InvalidArgument, "an OpenCL program is adopted by the back end's own call")
        })
    }

    /// Releases one object, unless the context's end has. It leaves its list first, because the
    /// driver may hand its address to another thread at once.
    pub(super) fn release_object<T: Copy + Eq + std::hash::Hash>(
        &self,
        list: fn(&mut Objects) -> &mut HashSet<T>,
        object: T,
        release: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if !list(&mut self.objects.lock()).remove(&object) {
            return Ok(());
        }
        release().inspect_err(|_| _ = list(&mut self.objects.lock()).insert(object))
    }

    /// Ends the context if the application has released it.
    pub fn end_if_abandoned(&self) {
        let known = KNOWN.lock();
        let is_abandoned = self.is_alive()
            && *self.leases.lock() == 0
            && (self.is_ours || self.count_references() == Ok(self.count_own_references()));
        let is_first = is_abandoned && !self.ended.swap(true, Ordering::AcqRel);
        drop(known);
        if is_first {
            let objects = std::mem::take(&mut *self.objects.lock());
            self.release(objects);
            self.released.store(true, Ordering::Release);
        }
    }

    /// It follows `!is_alive`, because the caller then frees host memory that work may be using.
    pub fn is_released(&self) -> bool {
        self.released.load(Ordering::Acquire)
    }

    /// Takes note of the application's queue.
    ///
    /// # Safety
    /// The queue is live.
    pub unsafe fn adopt_queue(&self, queue: Id) {
        if self.is_ours || !self.calls.counts_objects {
            return;
        }
        let (api, queues) = (&self.calls.api, &mut self.objects.lock().adopted_queues);
        // SAFETY: the caller's promise, and the set holds a reference to each of its queues.
        unsafe {
            let query = api.clGetCommandQueueInfo;
            let is_unused =
                |&queue: &Id| api::value(query, queue, CL_QUEUE_REFERENCE_COUNT) == Ok(1_u32);
            queues.extract_if(is_unused).for_each(|queue| _ = (api.clReleaseCommandQueue)(queue));
            if queues.insert(queue) {
                (api.clRetainCommandQueue)(queue);
            }
        }
    }

    /// On an unknown driver that counts objects, a borrowed context looks in use until its teardown.
    fn count_own_references(&self) -> usize {
        if !self.calls.counts_objects {
            return 1;
        }
        let Objects { allocations, queues, programs, scatter, adopted_queues, .. } =
            &*self.objects.lock();
        let handles: HashSet<_> = programs.values().flat_map(|program| &program.handles).collect();
        let scatter_count = if scatter.is_some() { self.calls.devices.len() } else { 0 };
        1 + 2 * allocations.len()
            + queues.union(adopted_queues).count()
            + handles.len()
            + scatter_count
    }

    fn count_references(&self) -> Result<usize> {
        let ContextApi { api, context, .. } = &*self.calls;
        // SAFETY: our reference keeps the context valid until it has ended.
        unsafe { api::value(api.clGetContextInfo, *context, CL_CONTEXT_REFERENCE_COUNT) }
            .map(|count: cl_uint| count as usize)
    }

    /// Nobody is left to hear of an error, so each step goes on after one.
    fn release(&self, objects: Objects) {
        let ContextApi { api, usm, context, devices, .. } = &*self.calls;
        // SAFETY: the objects are ours. The library has an event for the end of each dropped
        // queue's work, and no handle is left that could enqueue more.
        unsafe {
            for event in objects.events {
                (api.clWaitForEvents)(1, &event);
                (api.clReleaseEvent)(event);
            }
            for queue in objects.queues {
                (api.clFinish)(queue);
                (api.clReleaseCommandQueue)(queue);
            }
            objects
                .adopted_queues
                .into_iter()
                .for_each(|queue| _ = (api.clReleaseCommandQueue)(queue));
            drop((objects.programs, objects.scatter));
            for address in objects.allocations {
                (usm.clMemFreeINTEL)(*context, address);
            }
            (api.clReleaseContext)(*context);
            devices.iter().for_each(|&device| _ = (api.clReleaseDevice)(device));
        }
    }
}

impl Drop for Native {
    fn drop(&mut self) {
        if self.is_alive() {
            let objects = std::mem::take(self.objects.get_mut());
            self.release(objects);
        }
    }
}

impl Lease {
    /// With no `devices` it takes those known for the context, or those that the driver lists.
    /// `is_ours` says that the caller is about to release the context's only other reference.
    ///
    /// # Safety
    /// The context is live, and the devices are its own.
    pub unsafe fn new(api: &Api, context: Id, devices: &[Id], is_ours: bool) -> Result<Self> {
        super::deferred_release::sweep(api);
        // Declared first, so that a last reference is dropped after the lock.
        let found;
        let mut known = KNOWN.lock();
        let position = known.iter().position(|(address, _)| *address == context);
        found = position.and_then(|position| known[position].1.upgrade());
        if let Some(native) = found.as_ref().filter(|native| native.is_alive()) {
            if !devices.is_empty() && *devices != *native.calls.devices {
                return Err(error!(Mismatch, "the context is in use with another list of devices"));
            }
            *native.leases.lock() += 1;
            return Ok(Self(native.clone()));
        }
        // SAFETY: the caller's promise.
        let calls = unsafe {
            let calls = match devices {
                [] => {
                    let listed = api::list(api.clGetContextInfo, context, CL_CONTEXT_DEVICES)?;
                    ContextApi::new(*api, context, &listed)?
                }
                devices => ContextApi::new(*api, context, devices)?,
            };
            call!(api, clRetainContext(context))?;
            calls.devices.iter().for_each(|&device| _ = (api.clRetainDevice)(device));
            calls
        };
        let native = Arc::new(Native {
            calls: Arc::new(calls),
            identity: next_unique_id(),
            objects: Mutex::default(),
            is_ours,
            leases: Mutex::new(1),
            ended: AtomicBool::new(false),
            released: AtomicBool::new(false),
        });
        known.retain(|(address, native)| *address != context && native.strong_count() > 0);
        known.push((context, Arc::downgrade(&native)));
        Ok(Self(native))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        *self.0.leases.lock() -= 1;
        self.0.end_if_abandoned();
    }
}
