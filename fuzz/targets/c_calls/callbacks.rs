//! The client's hooks, library handles and kernel.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ffi::c_void;
use std::ptr::null_mut;

use device_global::capi::context::dg_context_teardown;
use device_global::capi::handles::dg_context;
use device_global::capi::host::*;
use device_global::capi::queue::dg_queue_create;
use device_global::capi::registry::dg_resolve;
use device_global::capi::release::dg_queue_release;
use device_global::capi::status::*;

use crate::backend::unless_failing;
use crate::input::{NAMES, succeeds};

thread_local! {
    static LAST_TOKEN: Cell<usize> = const { Cell::new(0) };
    /// The hooks' data that has had no cleanup, and the handles that have not been destroyed.
    pub static HOOKS: RefCell<BTreeSet<usize>> = const { RefCell::new(BTreeSet::new()) };
    pub static HANDLES: RefCell<BTreeSet<usize>> = const { RefCell::new(BTreeSet::new()) };
}

pub fn new_token(live: &mut BTreeSet<usize>) -> *mut c_void {
    LAST_TOKEN.set(LAST_TOKEN.get() + 1);
    live.insert(LAST_TOKEN.get());
    std::ptr::without_provenance_mut(LAST_TOKEN.get())
}

pub unsafe extern "C" fn work(_user: *mut c_void) -> dg_status {
    unless_failing(|| ())
}

pub unsafe extern "C" fn hook(user: *mut c_void, context: *const dg_context) -> dg_status {
    assert!(HOOKS.with_borrow(|live| live.contains(&user.addr())), "a hook runs after its cleanup");
    assert!(!succeeds(dg_context_teardown(context)));
    let mut queue = null_mut();
    succeeds(dg_queue_create(context, 0, &mut queue));
    let status = dg_resolve(queue, NAMES[0].as_ptr(), &mut 0);
    dg_queue_release(queue);
    status
}

pub unsafe extern "C" fn cleanup(user: *mut c_void) {
    assert!(HOOKS.with_borrow_mut(|live| live.remove(&user.addr())), "a cleanup runs twice");
}

pub unsafe extern "C" fn create(
    _user: *mut c_void,
    _device: usize,
    handle: *mut *mut c_void,
) -> dg_status {
    unless_failing(|| *handle = HANDLES.with_borrow_mut(new_token))
}

pub unsafe extern "C" fn set_queue(
    _user: *mut c_void,
    handle: *mut c_void,
    _queue: *mut c_void,
) -> dg_status {
    unless_failing(|| assert!(HANDLES.with_borrow(|live| live.contains(&handle.addr()))))
}

pub unsafe extern "C" fn destroy(_user: *mut c_void, handle: *mut c_void) -> dg_status {
    assert!(HANDLES.with_borrow_mut(|live| live.remove(&handle.addr())), "destroyed twice");
    unless_failing(|| ())
}

/// Copies 8 bytes from its first argument's address to each global, as far as those exist. With
/// `user`, it fails if they do not.
pub unsafe extern "C" fn kernel(user: *mut c_void, run: *const dg_host_run) -> dg_status {
    let (mut address, mut bytes) = (0_u64, [0_u8; 8]);
    succeeds(dg_host_run_argument(run, 0, (&raw mut address).cast(), 8));
    let status = dg_host_run_read(run, address, bytes.as_mut_ptr().cast(), 8);
    for name in NAMES {
        if succeeds(dg_host_run_global(run, name.as_ptr(), &mut address)) {
            succeeds(dg_host_run_write(run, address, bytes.as_ptr().cast(), 8));
        }
    }
    if succeeds(status) || user.is_null() { DG_OK } else { status }
}
