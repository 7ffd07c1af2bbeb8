//! Captures, and the resources that their graphs keep.
//!
//! The application's graph keeps a resource as a user object, which makes each replay about 2 µs
//! slower. A graph that the library owns keeps a list instead, and an event for its last replay.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::mem::DropGuard;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUstream, CUstreamCaptureStatus};

use super::status::{self, call, call_raw, check, with_relaxed_capture_mode};
use crate::error::{Result, error};
use crate::sync::StaticMutex;

type Resources = Vec<Box<dyn Send>>;

/// The library's own captures in progress, by their ids.
static OWNED_CAPTURES: StaticMutex<BTreeMap<u64, Resources>> = StaticMutex::new(BTreeMap::new());

/// Returns the id and the graph of the stream's capture.
unsafe fn get_capture(stream: CUstream) -> Result<(u64, sys::CUgraph)> {
    let (mut status, mut id, mut graph) =
        (CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, 0, null_mut());
    let found = unsafe {
        let get_info =
            status::driver_function!(cuStreamGetCaptureInfo_v2).get::<status::GetCaptureInfo>();
        get_info.map_or(status::CALL_REQUIRES_NEWER_DRIVER, |get_info| {
            get_info(stream, &mut status, &mut id, &mut graph, null_mut(), null_mut())
        })
    };
    check("cuStreamGetCaptureInfo", found)?;
    if status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE {
        return Err(error!(Capturing, "the stream's capture has been invalidated"));
    }
    Ok((id, graph))
}

unsafe extern "C" fn release_resources(resources: *mut c_void) {
    drop(unsafe { Box::from_raw(resources.cast::<Resources>()) });
}

/// # Safety
/// The stream is live.
pub(super) unsafe fn keep_with_graph(stream: CUstream, resource: Box<dyn Send>) -> Result<()> {
    let (id, graph) = unsafe { get_capture(stream) }?;
    if let Some(resources) = OWNED_CAPTURES.lock().get_mut(&id) {
        resources.push(resource);
        return Ok(());
    }
    let (mut object, resources) = (null_mut(), Box::into_raw(Box::new(vec![resource])).cast());
    let unsynchronised = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
    unsafe {
        call!(cuUserObjectCreate(
            &mut object,
            resources,
            Some(release_resources),
            1,
            unsynchronised
        ))
        .inspect_err(|_| release_resources(resources))?;
        let retained = call!(cuGraphRetainUserObject(graph, object, 1, 0));
        call_raw!(cuUserObjectRelease(object, 1));
        retained
    }
}

/// An executable graph, with what it uses. Its methods need its context to be current.
pub(crate) struct OwnedGraph {
    executable: usize,
    /// Replays of one graph run one after another, so the last one's event covers all.
    last_replay: usize,
    resources: Resources,
}

impl OwnedGraph {
    /// Captures what `work` enqueues. The capture ends even if that fails or panics.
    ///
    /// # Safety
    /// The stream is live.
    pub unsafe fn capture(stream: CUstream, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let (mode, mut graph) =
            (sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, null_mut());
        let end_capture =
            |graph: &mut sys::CUgraph| unsafe { call!(cuStreamEndCapture(stream, graph)) };
        let destroy = |graph: sys::CUgraph| {
            _ = (!graph.is_null()).then(|| unsafe { call_raw!(cuGraphDestroy(graph)) })
        };
        unsafe { call!(cuStreamBeginCapture_v2(stream, mode)) }?;
        let mut abandon = DropGuard::new(None, |id: Option<u64>| {
            let mut graph = null_mut();
            _ = end_capture(&mut graph);
            destroy(graph);
            let resources = id.and_then(|id| OWNED_CAPTURES.lock().remove(&id));
            drop(resources);
        });
        let id = *abandon.insert(unsafe { get_capture(stream) }?.0);
        OWNED_CAPTURES.lock().insert(id, Vec::new());
        work()?;
        DropGuard::dismiss(abandon);
        let ended = end_capture(&mut graph);
        let resources = OWNED_CAPTURES.lock().remove(&id).unwrap_or_default();
        let (graph, mut executable, mut event) =
            (DropGuard::new(graph, destroy), null_mut(), null_mut());
        ended?;
        with_relaxed_capture_mode(|| unsafe {
            call!(cuGraphInstantiateWithFlags(&mut executable, *graph, 0))?;
            call!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))
                .inspect_err(|_| _ = call_raw!(cuGraphExecDestroy(executable)))
        })?;
        Ok(Self { executable: executable as usize, last_replay: event as usize, resources })
    }

    /// # Safety
    /// The stream is live, and is not capturing.
    #[inline]
    pub unsafe fn launch(&mut self, stream: CUstream) -> Result<()> {
        unsafe {
            call!(cuGraphLaunch(self.executable as _, stream))?;
            // Without the event, only a wait shows that the replay has ended.
            call!(cuEventRecord(self.last_replay as _, stream))
                .or_else(|_| with_relaxed_capture_mode(|| call!(cuStreamSynchronize(stream))))
        }
    }

    /// Destroys the graph without waiting. The driver drops the resources after a pending replay.
    ///
    /// # Safety
    /// It is not used again.
    pub unsafe fn destroy(&mut self) -> Result<()> {
        unsafe extern "C" fn release(_: CUstream, _: sys::CUresult, resources: *mut c_void) {
            unsafe { release_resources(resources) }
        }
        with_relaxed_capture_mode(|| unsafe {
            let (event, mut stream) = (self.last_replay as sys::CUevent, null_mut());
            let mut result = Ok(());
            if status::is_ready("cuEventQuery", call_raw!(cuEventQuery(event))) == Ok(false) {
                // After an error the resources are leaked, because the replay may still use them.
                let resources = Box::into_raw(Box::new(std::mem::take(&mut self.resources))).cast();
                let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
                result = call!(cuStreamCreate(&mut stream, flags)).and_then(|()| {
                    call!(cuStreamWaitEvent(stream, event, 0))
                        .and_then(|()| {
                            call!(cuStreamAddCallback(stream, Some(release), resources, 0))
                        })
                        .and(call!(cuStreamDestroy_v2(stream)))
                });
            }
            result
                .and(call!(cuGraphExecDestroy(self.executable as _)))
                .and(call!(cuEventDestroy_v2(event)))
        })
    }
}
