//! Prepare and exclusive use, which C begins and ends with two calls.
//!
//! Their guards wait in the thread's own storage. So nothing is allocated, and an end with no begin
//! on this thread is an error. Each section holds a clone of its queue, so the handle's release on
//! another thread leaves it valid.

use std::cell::RefCell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use smallvec::SmallVec;

use super::boundary::{call, call_and_log};
use super::handles::{dg_context, dg_event, dg_global, dg_image, dg_queue};
use super::pointers::{Opaque, array, borrow, optional_out, out, present, start, wait_list_events};
use super::status::dg_status;
use crate::error::{catch_panic, error};
use crate::sync::NoDrainGuard;
use crate::transfer::ExclusiveUse;
use crate::{AnyGlobal, ErrorKind, Image, Prepared, Queue, Result, limits};

const MAX_PREPARED: usize = 8;

/// A guard, with the queue that it borrows.
struct Section<G> {
    guard: G,
    /// Only compared, since another thread may have released it.
    handle: *const dg_queue,
    queue: Queue,
}

struct Open {
    prepared: SmallVec<Section<Prepared<'static>>, MAX_PREPARED>,
    exclusive: Option<Section<ExclusiveUse<'static>>>,
    ends_at_exit: bool,
}

/// Ends what an exiting thread has left open, which teardown would wait for.
struct EndAtExit;

thread_local! {
    /// It has no destructor, so it still works in static destructors.
    static OPEN: ManuallyDrop<RefCell<Open>> = const {
        ManuallyDrop::new(RefCell::new(Open { prepared: SmallVec::new(), exclusive: None, ends_at_exit: false }))
    };
    static END_AT_EXIT: EndAtExit = const { EndAtExit };
}

impl Drop for EndAtExit {
    fn drop(&mut self) {
        end_all(|_, _| true);
    }
}

#[inline]
fn with_open<T>(change: impl FnOnce(&mut Open) -> T) -> T {
    OPEN.with(|open| change(&mut open.borrow_mut()))
}

impl Open {
    /// Touches the destructor's thread-local only once, so never after it has run.
    #[inline]
    fn end_at_exit(&mut self) {
        if !std::mem::replace(&mut self.ends_at_exit, true) {
            END_AT_EXIT.with(|_| ());
        }
    }
}

/// Drops the guard where it lies, because moving it out costs as much as the prepare did.
#[inline]
fn end_prepared(matches: impl Fn(*const dg_queue, &Queue) -> bool) -> bool {
    with_open(|Open { prepared, .. }| {
        let Some(index) = prepared.iter().rposition(|it| matches(it.handle, &it.queue)) else {
            return false;
        };
        let last = prepared.len() - 1;
        if index != last {
            prepared.swap(index, last);
        }
        prepared.truncate(last);
        true
    })
}

fn take_exclusive(
    matches: impl Fn(*const dg_queue, &Queue) -> bool,
) -> Option<Section<ExclusiveUse<'static>>> {
    with_open(|open| open.exclusive.take_if(|it| matches(it.handle, &it.queue)))
}

fn end_all(matches: impl Fn(*const dg_queue, &Queue) -> bool + Copy) {
    call_and_log(|| {
        while end_prepared(matches) {}
        drop(take_exclusive(matches));
    });
}

pub(super) fn end_all_on(queue: *const dg_queue) {
    end_all(|each, _| each == queue);
}

/// Gets an image ready for a launch by the caller's own code: makes the missing instances on the
/// queue's device, fills the slots, and orders the queue after that. It does not block, and for a
/// ready image it takes no lock and allocates nothing.
///
/// Enqueue the launch and then call `dg_prepare_end`; unloading and teardown wait for that. A
/// thread can have 8 open at once. The optional `event` gets the initialisation, which the queue
/// already waits for, or null once that has been seen complete.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_prepare_begin(
    queue: *const dg_queue,
    image: *const dg_image,
    event: *mut *mut dg_event,
) -> dg_status {
    call(|| unsafe {
        begin_prepare(queue, image, |on, image| {
            let prepared = image.prepare(on)?;
            optional_out(event).give_optional(prepared.event().cloned().map(dg_event))?;
            Ok(prepared)
        })
    })
}

#[inline]
unsafe fn begin_prepare(
    queue: *const dg_queue,
    image: *const dg_image,
    prepare: impl FnOnce(&'static Queue, &Image) -> Result<Prepared<'static>>,
) -> Result<()> {
    let (image, on) = unsafe { (&borrow(image, "image")?.0, &borrow(queue, "queue")?.0) };
    OPEN.with(|open| {
        let count = open.borrow().prepared.len() + 1;
        limits::check("the number of prepares open on this thread", count, MAX_PREPARED)?;
        let section = Section { guard: prepare(on, image)?, handle: queue, queue: on.clone() };
        let mut open = open.borrow_mut();
        open.prepared.push(section);
        open.end_at_exit();
        Ok(())
    })
}

/// The event-based `dg_prepare_begin`, with the rules of `dg_write_after`. It stores the wait list
/// for the launch in `events`: this one, and the initialisation if the queue does not wait for that.
///
/// `events` has room for `wait_count + 1`, and may be `wait_list`. It is valid until `dg_prepare_end`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_prepare_begin_after(
    queue: *const dg_queue,
    wait_list: *const *mut c_void,
    wait_count: usize,
    image: *const dg_image,
    events: *mut *mut c_void,
    event_count: *mut usize,
) -> dg_status {
    call(|| unsafe {
        let wait_list = wait_list_events(wait_list, wait_count).map(|_| wait_list)?;
        let (events, event_count) =
            (start(events, wait_count + 1, "events")?, out(event_count, "event_count")?);
        begin_prepare(queue, image, |on, image| {
            let (prepared, pending) = image.prepare_without_barrier(on)?;
            events.copy_from(wait_list, wait_count);
            pending.inspect(|event| events.add(wait_count).write(Opaque(event.0).pointer()));
            event_count.set(wait_count + usize::from(pending.is_some())).map(|()| prepared)
        })
    })
}

/// Ends one successful `dg_prepare_begin` of this thread on this queue handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_prepare_end(queue: *const dg_queue) -> dg_status {
    call(|| {
        present(queue.cast(), "queue")?;
        if end_prepared(|each, _| each == queue) { Ok(()) } else { Err(not_begun("prepare")) }
    })
}

/// Begins one step for these globals: what this thread enqueues on the queue until
/// `dg_exclusive_end` is atomic against every other exclusive use of any of them, and against
/// plain copies, on all threads and queues.
///
/// The device waits by events; the host waits only while another thread is inside its own use.
/// Inside, the context is current, and copies must be of these globals and on this queue.
/// Nesting and capture are refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_exclusive_begin(
    queue: *const dg_queue,
    globals: *const *const dg_global,
    count: usize,
) -> dg_status {
    call(|| unsafe {
        let (on, globals) = (&borrow(queue, "queue")?.0, array(globals, count, "globals")?);
        globals.iter().try_for_each(|&global| borrow(global, "globals[i]").map(drop))?;
        let globals = globals.iter().flat_map(|&global| borrow(global, "globals[i]"));
        let section = on.begin_exclusive_use(globals.map(|global| global.0.target()))?;
        with_open(|open| {
            open.exclusive = Some(Section { guard: section, handle: queue, queue: on.clone() });
            open.end_at_exit();
        });
        Ok(())
    })
}

/// Ends this thread's exclusive use on this queue handle. The globals are released even if it fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_exclusive_end(queue: *const dg_queue) -> dg_status {
    call(|| {
        present(queue.cast(), "queue")?;
        let section = take_exclusive(|each, _| each == queue);
        let mut section = section.ok_or_else(|| not_begun("exclusive use"))?;
        section.guard.end().map_err(|error| section.queue.annotate(error))
    })
}

/// Ends the attachment, for the destructor of a native context. Unlike `dg_context_teardown`, it
/// works between a begin call and its end: it first ends this thread's on this context.
///
/// If teardown fails twice, it forgets the context, so that no driver call comes later, and returns
/// the failure. During a CUDA graph capture, when work cannot be waited for, it stays attached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_context_detach(context: *const dg_context) -> dg_status {
    call(|| unsafe {
        let context = borrow(context, "context")?.0.clone();
        end_all(|_, queue| Arc::ptr_eq(queue.state(), context.state()));
        let detach = || match context.teardown().or_else(|_| context.teardown()) {
            Err(error) if error.kind() != ErrorKind::Capturing => context.forget().and(Err(error)),
            result => result,
        };
        // Another thread would wait for ever for a call of this context that this thread is inside.
        let has_sections = with_open(|open| !open.prepared.is_empty() || open.exclusive.is_some());
        let may_be_in_own_call = !has_sections && context.state().driver.calls.has_calls();
        if may_be_in_own_call || NoDrainGuard::check_absent().is_ok() {
            return detach();
        }
        // This thread holds guards and locks of other contexts, under which it may not tear down.
        std::thread::scope(|scope| -> Result<()> {
            let detach_in_thread = || catch_panic("the library", detach);
            match std::thread::Builder::new().spawn_scoped(scope, detach_in_thread) {
                Ok(thread) => thread.join().expect("its panics are caught"),
                Err(_) => detach(),
            }
        })
    })
}

#[cold]
fn not_begun(what: &str) -> crate::Error {
    error!(InvalidArgument, "this thread has begun no {what} on this queue handle")
}
