//! The values of a (device, context) as a whole.

use std::ffi::{c_char, c_void};

use super::boundary::{call, callback};
use super::handles::{dg_event, dg_global, dg_queue, dg_registry, dg_snapshot};
use super::pointers::{borrow, bytes, null, optional, optional_out, out, text};
use super::status::dg_status;
use crate::{Snapshot, limits};

/// Calls `visit` for each global that the host or a loaded image declares, but for those in image
/// scope, until one call fails. `global` lasts for that call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_registry_for_each(
    registry: *const dg_registry,
    visit: Option<unsafe extern "C" fn(user: *mut c_void, global: *const dg_global) -> dg_status>,
    user: *mut c_void,
) -> dg_status {
    call(|| unsafe {
        let (registry, visit) =
            (&borrow(registry, "registry")?.0, visit.ok_or_else(|| null("visit"))?);
        let mut globals = registry.list_globals()?.into_iter().map(dg_global);
        globals.try_for_each(|global| callback("visit", || visit(user, &global)))
    })
}

/// Enqueues a write of the initial value, at the same address and whatever the host access. Without
/// the optional `global`, it resets all that `dg_registry_for_each` lists. `event` is optional.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_reset(
    queue: *const dg_queue,
    global: *const dg_global,
    event: *mut *mut dg_event,
) -> dg_status {
    call(|| unsafe {
        let queue = &borrow(queue, "queue")?.0;
        let reset =
            optional(global).map_or_else(|| queue.reset_globals(), |global| global.0.reset(queue));
        optional_out(event).give(dg_event(reset?))
    })
}

/// Reads all that `dg_registry_for_each` lists, used yet or not and whatever its host access. It
/// blocks. Without the optional `queue`, it creates an empty snapshot.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_snapshot_create(
    queue: *const dg_queue,
    snapshot: *mut *mut dg_snapshot,
) -> dg_status {
    call(|| unsafe {
        let snapshot = out(snapshot, "snapshot")?;
        let taken = optional(queue).map(|queue| queue.0.enqueue_snapshot()?.wait()).transpose()?;
        snapshot.give(dg_snapshot(taken.unwrap_or_else(Snapshot::default)))
    })
}

/// Adds a copy of a value. No other thread may be using the snapshot.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_snapshot_add(
    snapshot: *mut dg_snapshot,
    name: *const c_char,
    value: *const c_void,
    size: usize,
) -> dg_status {
    call(|| unsafe {
        limits::check("the size", size, limits::MAX_GLOBAL_BYTES)?;
        let (name, value) = (text(name, "name")?, bytes(value, size, "value")?);
        snapshot.as_mut().ok_or_else(|| null("snapshot"))?.0.push(name, value)
    })
}

/// Calls `visit` for each value, until one call fails. `name` and `value` last for that call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_snapshot_for_each(
    snapshot: *const dg_snapshot,
    visit: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            name: *const c_char,
            value: *const c_void,
            size: usize,
        ) -> dg_status,
    >,
    user: *mut c_void,
) -> dg_status {
    call(|| unsafe {
        let (snapshot, visit) =
            (&borrow(snapshot, "snapshot")?.0, visit.ok_or_else(|| null("visit"))?);
        snapshot.iter().try_for_each(|(name, value)| {
            let name = format!("{name}\0");
            callback("visit", || {
                visit(user, name.as_ptr().cast(), value.as_ptr().cast(), value.len())
            })
        })
    })
}

/// Enqueues writes of a snapshot's values. Other globals keep theirs. If a name or a size does not
/// match, nothing is written. `event` is optional.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_snapshot_restore(
    queue: *const dg_queue,
    snapshot: *const dg_snapshot,
    event: *mut *mut dg_event,
) -> dg_status {
    call(|| unsafe {
        let (queue, snapshot) = (&borrow(queue, "queue")?.0, &borrow(snapshot, "snapshot")?.0);
        optional_out(event).give(dg_event(queue.restore_snapshot(snapshot)?))
    })
}
