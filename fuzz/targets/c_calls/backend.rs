//! A table of callbacks that works at once, on the heap, where the sanitizer sees every misuse.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};

use device_global::capi::errors::dg_fail;
use device_global::capi::registry::dg_placement;
use device_global::capi::status::*;
use device_global::capi::table::{dg_backend, dg_transfer};

use crate::input::{Input, NAMES};

type Pointer = *mut c_void;

const SYMBOL_BYTES: usize = 16;
pub const MODULE_BYTES: usize = SYMBOL_BYTES * NAMES.len();

unsafe extern "C" {
    fn malloc(size: usize) -> Pointer;
    fn free(pointer: Pointer);
}

thread_local! {
    /// The callback that brings this to 0 fails.
    pub static CALLS_UNTIL_FAILURE: Cell<usize> = const { Cell::new(0) };
}

pub fn unless_failing(work: impl FnOnce()) -> dg_status {
    if CALLS_UNTIL_FAILURE.replace(CALLS_UNTIL_FAILURE.get().saturating_sub(1)) == 1 {
        return unsafe { dg_fail(DG_DRIVER, 7, c"as planned".as_ptr()) };
    }
    work();
    DG_OK
}

/// A queue, an event or a module is an allocation, so using a dead one is seen.
unsafe fn touch(object: Pointer) {
    object.cast::<u8>().write_volatile(0);
}

macro_rules! callbacks {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        unsafe extern "C" fn $name(_user: Pointer, $($argument: $type),*) -> dg_status {
            unless_failing(|| $body)
        }
    )*};
}

callbacks! {
    fn allocate(_device: usize, size: usize, _placement: dg_placement, address: *mut u64) {
        *address = malloc(size).expose_provenance() as u64;
    }
    fn deallocate(_device: usize, address: u64, _placement: dg_placement) {
        free(address as Pointer);
    }
    fn copy(queue: Pointer, transfer: *const dg_transfer) {
        touch(queue);
        let dg_transfer { to, from, size, .. } = *transfer;
        (to as *mut u8).copy_from_nonoverlapping(from as *const u8, size);
    }
    fn record(queue: Pointer, event: *mut Pointer) {
        touch(queue);
        if (*event).is_null() { *event = malloc(1) } else { touch(*event) }
    }
    fn wait(queue: Pointer, event: Pointer) {
        [queue, event].into_iter().for_each(|object| touch(object));
    }
    fn is_complete(event: Pointer, complete: *mut bool) {
        touch(event);
        *complete = true;
    }
    fn block_on(event: Pointer) { touch(event) }
    fn destroy(object: Pointer) { free(object) }
    fn create_event(event: *mut Pointer) { *event = malloc(1) }
    fn create_queue(_device: usize, queue: *mut Pointer) { *queue = malloc(1) }
    fn load(_code: *const c_void, _size: usize, module: *mut Pointer) { *module = malloc(MODULE_BYTES) }
}

/// Every module has a variable of each usual name.
unsafe extern "C" fn symbol(
    _user: Pointer,
    module: Pointer,
    _device: usize,
    name: *const c_char,
    address: *mut u64,
    size: *mut usize,
) -> dg_status {
    let Some(position) = NAMES.iter().position(|&each| each == CStr::from_ptr(name)) else {
        return DG_NOT_FOUND;
    };
    unless_failing(|| {
        let variable = module.cast::<[u64; 2]>().add(position);
        // As a slot, it states a size of 8.
        variable.write_unaligned([0, 8]);
        (*address, *size) = (variable.expose_provenance() as u64, SYMBOL_BYTES);
    })
}

/// Any callback may be missing.
pub fn table(input: &Input) -> dg_backend {
    let usually = || !input.rarely();
    dg_backend {
        struct_size: size_of::<dg_backend>() - if usually() { 0 } else { input.below(200) },
        name: if usually() { c"fuzzed".as_ptr() } else { input.name() },
        identity: input.below(3) as u64,
        devices: input.number(3).wrapping_add(1),
        alignment: if usually() { 8 } else { input.below(4) },
        immediate_write_bytes: input.size(),
        flags: input.flags(4),
        allocate: usually().then_some(allocate),
        deallocate: usually().then_some(deallocate),
        copy: usually().then_some(copy),
        record: usually().then_some(record),
        wait: usually().then_some(wait),
        is_complete: usually().then_some(is_complete),
        block_on: usually().then_some(block_on),
        destroy_event: usually().then_some(destroy),
        symbol: usually().then_some(symbol),
        create_event: (input.below(2) == 0).then_some(create_event),
        create_queue: usually().then_some(create_queue),
        destroy_queue: usually().then_some(destroy),
        load: usually().then_some(load),
        unload: usually().then_some(destroy),
        ..unsafe { std::mem::zeroed() }
    }
}
