//! Finds a program's variables on a driver that cannot, such as PoCL.
//!
//! The program gets one more kernel, which reports the address, size and name of each.

use std::ffi::CStr;
use std::fmt::Write;
use std::ptr::{null, null_mut};

use hashbrown::HashMap;
use opencl_sys::CL_TRUE;

use super::api::{Id, NO_EVENTS, call, create};
use super::context_api::ContextApi;
use super::kernel::Kernel;
use super::kernel::ONE_THREAD;
use crate::backend::{Argument, Symbol};
use crate::{Result, limits};

pub(super) const KERNEL: &CStr = c"device_global_locate";

/// The number of variables, and the bytes of their names.
const HEADER_BYTES: usize = 16;

pub(super) type Symbols = HashMap<Box<[u8]>, Symbol>;

/// Gives the kernel's source.
pub(crate) fn source<'a>(symbols: impl IntoIterator<Item = &'a str>) -> Result<String> {
    let (mut names, mut entries, mut count) = (String::new(), String::new(), 0);
    for symbol in symbols {
        limits::check_identifier(symbol)?;
        count += 1;
        let _infallible = write!(names, "{symbol} ");
        let _infallible = writeln!(
            entries,
            "    *device_global_out++ = device_global_writable(&{symbol}); *device_global_out++ = sizeof {symbol};"
        );
    }
    let (kernel, bytes) = (KERNEL.to_string_lossy(), names.len());
    Ok(format!(
        r#"

// A constant may lie in memory that a copy cannot write to, so listing one does not compile.
#pragma clang diagnostic error "-Wincompatible-pointer-types-discards-qualifiers"
static ulong device_global_writable(global volatile void* device_global_it) {{
    return (ulong)device_global_it;
}}
constant char device_global_names[] = "{names}";
kernel void {kernel}(global ulong* device_global_out, ulong device_global_room) {{
    *device_global_out++ = {count}; *device_global_out++ = {bytes};
    if (device_global_room < {HEADER_BYTES}ul + 16ul * {count} + {bytes}) return;
{entries}    for (ulong device_global_at = 0; device_global_at < {bytes}; device_global_at++)
        ((global char*)device_global_out)[device_global_at] = device_global_names[device_global_at];
}}
"#
    ))
}

/// Runs the kernel on a device, on a queue of its own, and waits for it.
pub(super) fn run(calls: &ContextApi, kernel: &Kernel, device: usize) -> Result<Symbols> {
    let queue = calls.create_queue(device, 0)?;
    let report = fetch(calls, kernel, device, queue, HEADER_BYTES).and_then(|header| {
        let (count, name_bytes) = (header[0] as usize, header[1] as usize);
        limits::check("the number of variables", count, limits::MAX_GLOBALS)?;
        limits::check("the size of their names", name_bytes, limits::MAX_IMAGE_BYTES)?;
        Ok((count, fetch(calls, kernel, device, queue, HEADER_BYTES + 16 * count + name_bytes)?))
    });
    // SAFETY: the queue is ours.
    unsafe { (calls.api.clReleaseCommandQueue)(queue) };
    let (count, words) = report?;
    let (entries, names) = words[HEADER_BYTES / 8..].split_at(2 * count);
    let names = bytemuck::cast_slice::<_, u8>(names).split(|&byte| byte == b' ');
    let symbol = |entry: &[u64]| Symbol { address: entry[0], size: Some(entry[1] as usize) };
    Ok(names.map(Into::into).zip(entries.chunks(2).map(symbol)).collect())
}

fn fetch(
    calls: &ContextApi,
    kernel: &Kernel,
    device: usize,
    queue: Id,
    bytes: usize,
) -> Result<Vec<u64>> {
    let ContextApi { api, usm, context, devices, .. } = calls;
    let mut words = vec![0_u64; bytes.div_ceil(8)];
    // SAFETY: the kernel writes no more than `bytes`, and the queue is idle before the free.
    unsafe {
        let report =
            create!(usm, clDeviceMemAllocINTEL(*context, devices[device], null(), bytes, 0))?;
        let size = bytes.to_ne_bytes();
        let arguments = [Argument::Address(report), Argument::Value(&size)];
        let to = words.as_mut_ptr() as u64;
        let fetched = kernel.launch(queue, &ONE_THREAD, &arguments, NO_EVENTS).and_then(|()| {
            call!(
                usm,
                clEnqueueMemcpyINTEL(queue, CL_TRUE, to, report, bytes, 0, null(), null_mut())
            )
        });
        (api.clFinish)(queue);
        fetched.and(call!(usm, clMemFreeINTEL(*context, report)))?;
    }
    Ok(words)
}
