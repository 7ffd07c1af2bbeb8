//! The rows for paths that should cost nanoseconds.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hint::black_box;
use std::ptr::null_mut;

use cudarc::cublas::sys as blas;
use device_global::Registry;

use crate::program::{Gpu, ONE_THREAD, Twins};
use crate::support::driver::cu;
use crate::support::{AnyResult, Dice, Times, in_turns, on_threads, time};

/// Times `count` calls of `step` and the wait for their work.
pub fn steps(gpu: &Gpu, count: usize, mut step: impl FnMut(usize) -> AnyResult) -> AnyResult<f64> {
    time(count, || (0..count).try_for_each(&mut step).and_then(|()| gpu.stream.synchronize()))
}

pub fn launch(gpu: &Gpu) -> AnyResult<Times> {
    let twins = Twins::new(gpu, 64)?;
    let kernel = twins.image.kernel("touch")?;
    // SAFETY: the kernel takes one word.
    let ours =
        |_| Ok(unsafe { kernel.launch_builder(&twins.queue)?.arg(&0_u64).launch(ONE_THREAD) }?);
    let bare = |_| gpu.stream.launch(twins.ours.touch, 0);
    let times = in_turns(301, || steps(gpu, 200, ours), || steps(gpu, 200, bare))?;
    twins.program.verify(&twins.ours, 1)?;
    twins.finish().map(|()| times)
}

pub fn resolve(gpu: &Gpu, threads: usize) -> AnyResult<Times> {
    let twins = Twins::new(gpu, 64)?;
    let (global, name) = (&twins.globals[500], &twins.program.names[500]);
    let slot = twins.theirs.module.symbol(name)?;
    let address = twins.program.address(&twins.ours, 500)?;
    let ours =
        || calls(gpu, threads, 500_000, address, || Ok(black_box(global).address(&twins.queue)?));
    let baseline = || {
        calls(gpu, threads, 32_000 / threads, slot, || twins.theirs.module.symbol(black_box(name)))
    };
    let times = in_turns(11, ours, baseline)?;
    twins.finish().map(|()| times)
}

/// The time of one call, as a thread sees it while all are calling.
fn calls(
    gpu: &Gpu,
    threads: usize,
    count: usize,
    expected: u64,
    call: impl Fn() -> AnyResult<u64> + Sync,
) -> AnyResult<f64> {
    let repeat = |_| {
        gpu.native.bind_to_thread()?;
        for _ in 0..count {
            assert_eq!(call()?, expected);
        }
        Ok(())
    };
    Ok(on_threads(threads, repeat)? / count as f64)
}

pub fn resolve_name(gpu: &Gpu) -> AnyResult<Times> {
    let (twins, mut dice) = (Twins::new(gpu, 64)?, Dice(1));
    let (program, module, queue) = (&twins.program, &twins.theirs.module, &twins.queue);
    let names = program.names.iter().map(|name| name.to_str()).collect::<Result<Vec<_>, _>>()?;
    let slots =
        program.names.iter().map(|name| module.symbol(name)).collect::<AnyResult<Vec<_>>>()?;
    let addresses = (0..names.len())
        .map(|global| program.address(&twins.ours, global))
        .collect::<AnyResult<Vec<_>>>()?;
    let order: Vec<_> = (0..20_000).map(|_| dice.below(names.len())).collect();
    let look_up = |expected: &[u64], find: &dyn Fn(usize) -> AnyResult<u64>| {
        time(order.len(), || {
            order.iter().try_for_each(|&global| {
                find(global).map(|found| assert_eq!(found, expected[global]))
            })
        })
    };
    let slower = || {
        let by_name = look_up(&addresses, &|global| Ok(queue.resolve(names[global])?))?;
        let by_address = look_up(&addresses, &|global| {
            Ok(queue.resolve_host_address(program.initial[global].as_ptr())?)
        })?;
        Ok(by_name.max(by_address))
    };
    let times =
        in_turns(21, slower, || look_up(&slots, &|global| module.symbol(&program.names[global])))?;
    twins.finish().map(|()| times)
}

pub fn handle(gpu: &Gpu) -> AnyResult<Times> {
    thread_local!(static HANDLES: RefCell<HashMap<usize, usize>> = RefCell::default());
    let (context, queue) = gpu.attach(&Registry::new())?;
    let cache = context.cublas()?;
    let stream_of = |handle: usize| {
        let mut stream = null_mut();
        // SAFETY: the handle is live.
        unsafe { blas::cublasGetStream_v2(handle as _, &mut stream) };
        stream as usize
    };
    // A second lease gives the baseline its handle.
    let theirs = cache.lease(&queue)?;
    let (our_handle, their_handle) = (cache.lease(&queue)?.raw() as usize, theirs.raw() as usize);
    HANDLES.with_borrow_mut(|handles| handles.insert(gpu.native.cu_ctx() as usize, their_handle));
    let baseline = || -> AnyResult<usize> {
        let (mut current, mut primary, device) = (null_mut(), null_mut(), gpu.native.cu_device());
        cu!(cuCtxGetCurrent(&mut current));
        cu!(cuDevicePrimaryCtxRetain(&mut primary, device));
        cu!(cuDevicePrimaryCtxRelease_v2(device));
        let handle = HANDLES.with_borrow(|handles| handles[&(primary as usize)]);
        assert!(current == primary && stream_of(handle) == gpu.stream.0);
        Ok(handle)
    };
    let gets = |expected, get: &dyn Fn() -> AnyResult<usize>| {
        time(50_000, || {
            (0..50_000).try_for_each(|_| get().map(|handle| assert_eq!(handle, expected)))
        })
    };
    let ours = || Ok(cache.lease(black_box(&queue))?.raw() as usize);
    let times = in_turns(21, || gets(our_handle, &ours), || gets(their_handle, &baseline))?;
    assert_eq!(stream_of(our_handle), gpu.stream.0);
    drop(theirs);
    context.teardown()?;
    Ok(times)
}
