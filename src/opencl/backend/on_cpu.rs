//! Copies that a CPU device runs as native kernels, which are functions of the host.
//!
//! They need no compiler, take their arguments at the call, and skip the thread pool that a
//! driver's own copy may start.

use std::ptr::null;

use super::api::{Events, Id, call};
use super::context_api::ContextApi;
use crate::Result;
use crate::backend::{Piece, ScatterInfo};

/// A longer copy gains from the driver's threads.
pub(super) const MAX_COPY_BYTES: usize = 256 << 10;

pub(super) const SCATTER: ScatterInfo =
    ScatterInfo { min_pieces: 2, max_inline_bytes: usize::MAX, reaches_slots: true };

/// # Safety
/// As for [`Backend::copy`](crate::backend::Backend::copy), on a device that runs host functions.
pub(super) unsafe fn copy(
    calls: &ContextApi,
    queue: Id,
    to: u64,
    from: u64,
    len: usize,
    events: Events,
) -> Result<()> {
    unsafe extern "C" fn run(argument: *const u8) {
        // SAFETY: the driver passes its copy of the three words, which describe a valid copy.
        unsafe {
            let [to, from, len] = argument.cast::<[u64; 3]>().read_unaligned();
            (to as *mut u8).copy_from_nonoverlapping(from as *const u8, len as usize);
        }
    }
    // SAFETY: the caller's promise.
    unsafe { enqueue(calls, queue, run, bytemuck::bytes_of(&[to, from, len as u64]), events) }
}

/// # Safety
/// As for [`enqueue_scatter`](crate::backend::Scatter::enqueue_scatter), on such a device.
pub(super) unsafe fn scatter(
    calls: &ContextApi,
    queue: Id,
    piece_count: usize,
    table: &[u8],
    events: Events,
) -> Result<()> {
    unsafe extern "C" fn run(argument: *const u8) {
        // SAFETY: the driver passes its copy of the count and the table, whose pieces are valid.
        unsafe {
            let table = argument.add(size_of::<usize>());
            for index in 0..argument.cast::<usize>().read_unaligned() {
                let Piece { address, offset, len } =
                    table.cast::<Piece>().add(index).read_unaligned();
                (address as *mut u8)
                    .copy_from_nonoverlapping(table.add(offset as usize), len as usize);
            }
        }
    }
    // SAFETY: the caller's promise.
    unsafe { enqueue(calls, queue, run, &[&piece_count.to_ne_bytes(), table].concat(), events) }
}

unsafe fn enqueue(
    calls: &ContextApi,
    queue: Id,
    run: unsafe extern "C" fn(*const u8),
    argument: &[u8],
    events: Events,
) -> Result<()> {
    let (bytes, len) = (argument.as_ptr(), argument.len());
    // SAFETY: the caller passes a live queue, and the driver copies the argument during the call.
    unsafe {
        call!(
            calls.api,
            clEnqueueNativeKernel(
                queue,
                run,
                bytes,
                len,
                0,
                null(),
                null(),
                events.0,
                events.1,
                events.2
            )
        )
    }
}
