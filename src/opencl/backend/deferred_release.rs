//! Puts off the last release of an out-of-order queue on Intel's CPU runtime.
//!
//! That driver's worker holds the queue for a moment after its last command has completed, even
//! past `clFinish`. If the worker's is the last reference, it waits for itself for ever. Nothing
//! tells when it has let go, so the queue is kept until it has been idle for a good while.

use std::collections::VecDeque;
use std::ptr::null;
use std::time::{Duration, Instant};

use opencl_sys::*;
use parking_lot::Mutex;

use super::api::{self, Api, Id, call};
use super::context_api::ContextApi;

const MIN_IDLE_TIME: Duration = Duration::from_secs(2);

/// Oldest first.
static DEFERRED: Mutex<VecDeque<DeferredQueue>> = Mutex::new(VecDeque::new());

/// Holds a reference to each of its objects.
struct DeferredQueue {
    queue: Id,
    context: Id,
    device: Id,
    /// The end of the queue's work.
    end: Id,
    since: Instant,
    was_idle: bool,
}

/// Gives up a reference to the application's queue, without waiting for its work.
///
/// # Safety
/// The reference is the caller's, and the context is live.
pub(crate) unsafe fn release_queue(calls: &ContextApi, queue: Id) {
    let (api, context, mut end) = (&calls.api, calls.context, Id::NULL);
    let is_intel_cpu = calls.is_cpu && calls.variable_pointer.is_some();
    // SAFETY: the caller's promise.
    unsafe {
        if is_intel_cpu
            && api::value(api.clGetCommandQueueInfo, queue, CL_QUEUE_REFERENCE_COUNT) == Ok(1_u32)
            && calls.is_in_order(queue) == Ok(false)
            && let Ok(device) = api::value(api.clGetCommandQueueInfo, queue, CL_QUEUE_DEVICE)
            && call!(api, clEnqueueBarrierWithWaitList(queue, 0, null(), &mut end)).is_ok()
        {
            (api.clFlush)(queue);
            (api.clRetainContext)(context);
            (api.clRetainDevice)(device);
            let (since, was_idle) = (Instant::now(), false);
            DEFERRED.lock().push_back(DeferredQueue {
                queue,
                context,
                device,
                end,
                since,
                was_idle,
            });
        } else {
            (api.clReleaseCommandQueue)(queue);
        }
    }
    sweep(api);
}

/// Releases the queues that have been idle long enough.
pub(super) fn sweep(api: &Api) {
    let mut deferred = DEFERRED.lock();
    while deferred.front().is_some_and(|oldest| oldest.since.elapsed() > MIN_IDLE_TIME)
        && let Some(oldest) = deferred.pop_front()
    {
        // SAFETY: the references are ours.
        unsafe {
            if oldest.was_idle {
                (api.clReleaseEvent)(oldest.end);
                (api.clReleaseCommandQueue)(oldest.queue);
                (api.clReleaseContext)(oldest.context);
                (api.clReleaseDevice)(oldest.device);
                continue;
            }
            let status =
                api::value(api.clGetEventInfo, oldest.end, CL_EVENT_COMMAND_EXECUTION_STATUS);
            let was_idle = status.is_ok_and(|status: cl_int| status <= CL_COMPLETE);
            deferred.push_back(DeferredQueue { since: Instant::now(), was_idle, ..oldest });
        }
    }
}
