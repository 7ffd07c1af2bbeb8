//! The rows for first use and teardown.

use device_global::testing::CudaPlatform;
use device_global::{Image, Queue, Registry};

use crate::program::{Gpu, Loaded, Program};
use crate::support::driver::{self, OneByOne, Slots};
use crate::support::{AnyResult, Times, in_turns, time};

fn first_launch(gpu: &Gpu, queue: &Queue, program: &Program, loaded: &Loaded) -> AnyResult<Image> {
    let image = program.adopt(queue.context(), loaded)?;
    let prepared = image.prepare(queue)?;
    gpu.stream.launch(loaded.touch, 0)?;
    drop(prepared);
    Ok(image)
}

/// Loads the programs, times `launch` of each until the kernels end, and checks the values.
fn time_first_launches(
    gpu: &Gpu,
    programs: &[Program],
    mut launch: impl FnMut(&Program, &Loaded) -> AnyResult,
) -> AnyResult<(f64, Vec<Loaded>)> {
    let modules = programs.iter().map(Program::load).collect::<AnyResult<Vec<_>>>()?;
    gpu.native.synchronize()?;
    let elapsed = time(1, || {
        programs.iter().zip(&modules).try_for_each(|(program, loaded)| launch(program, loaded))?;
        gpu.stream.synchronize()
    })?;
    programs
        .iter()
        .zip(&modules)
        .try_for_each(|(program, loaded)| program.verify(loaded, programs.len()))?;
    Ok((elapsed, modules))
}

/// Gives the times of the first launches and of freeing.
fn one_by_one(gpu: &Gpu, programs: &[Program]) -> AnyResult<(f64, f64)> {
    let mut made = OneByOne::default();
    let (elapsed, _modules) = time_first_launches(gpu, programs, |program, loaded| {
        program.make_one_by_one(gpu.stream, loaded, &mut made)?;
        gpu.stream.launch(loaded.touch, 0)
    })?;
    Ok((elapsed, time(1, || made.free())?))
}

/// Gives our programs, the baseline's, and a registry that declares their globals.
fn declared(
    modules: usize,
    globals: usize,
    slots: Slots,
) -> AnyResult<(Vec<Program>, Vec<Program>, Registry)> {
    let programs = |slots| {
        (0..modules).map(|number| Program::new(number, globals, 64, slots)).collect::<Vec<_>>()
    };
    let (ours, registry) = (programs(slots), Registry::new());
    ours.iter().try_for_each(|program| program.declare(&registry).map(drop))?;
    Ok((ours, programs(Slots::Listed), registry))
}

pub fn first(
    gpu: &Gpu,
    modules: usize,
    globals: usize,
    slots: Slots,
    rounds: usize,
) -> AnyResult<Times> {
    let (programs, theirs, registry) = declared(modules, globals, slots)?;
    let (context, queue) = gpu.attach(&registry)?;
    let ours = || {
        let mut images = Vec::with_capacity(modules);
        let (elapsed, _modules) = time_first_launches(gpu, &programs, |program, loaded| {
            first_launch(gpu, &queue, program, loaded).map(|image| images.push(image))
        })?;
        images.iter().try_for_each(Image::unload)?;
        context.remove_associated_resources()?;
        Ok(elapsed)
    };
    let times = in_turns(rounds, ours, || Ok(one_by_one(gpu, &theirs)?.0))?;
    context.teardown()?;
    Ok(times)
}

/// Gives the times of attaching and launching, and of teardown.
fn attached(gpu: &Gpu, programs: &[Program], registry: &Registry) -> AnyResult<(f64, f64)> {
    let mut held = None;
    let (elapsed, _modules) = time_first_launches(gpu, programs, |program, loaded| {
        let (context, queue) = gpu.attach(registry)?;
        held = Some((first_launch(gpu, &queue, program, loaded)?, queue, context));
        Ok(())
    })?;
    let (_, _, context) = held.as_ref().ok_or("nothing was launched")?;
    let teardown = time(1, || Ok(context.teardown()?))?;
    assert!(context.report()?.is_empty());
    Ok((elapsed, teardown))
}

pub fn fresh(globals: usize) -> AnyResult<Times> {
    let (programs, theirs, registry) = declared(1, globals, Slots::Header)?;
    let in_new_context = |side: &dyn Fn(&Gpu) -> AnyResult<(f64, f64)>| {
        let fresh = Gpu::new(CudaPlatform::new_context()?)?;
        Ok(side(&fresh)?.0)
    };
    in_turns(
        9,
        || in_new_context(&|gpu| attached(gpu, &programs, &registry)),
        || in_new_context(&|gpu| one_by_one(gpu, &theirs)),
    )
}

pub fn teardown(gpu: &Gpu) -> AnyResult<Times> {
    let (programs, theirs, registry) = declared(1, 1000, Slots::Header)?;
    in_turns(15, || Ok(attached(gpu, &programs, &registry)?.1), || Ok(one_by_one(gpu, &theirs)?.1))
}

pub fn zero(gpu: &Gpu) -> AnyResult<Times> {
    const BYTES: usize = 256 << 20;
    let registry = Registry::new();
    let (global, (context, queue)) =
        (registry.declare_zeroed::<u8>("ZEROS", BYTES)?, gpu.attach(&registry)?);
    let mut zeros = vec![1_u8; BYTES];
    std::hint::black_box(&mut zeros).fill(0);
    let timed = |make: &dyn Fn() -> AnyResult<u64>| {
        let mut address = 0;
        let elapsed = time(1, || make().map(|made| address = made).and(gpu.stream.synchronize()))?;
        for offset in [0, BYTES as u64 / 2, BYTES as u64 - 8] {
            assert_eq!(driver::read_word(address + offset)?, 0);
            // The next round may get the same memory.
            gpu.stream.write(address + offset, &[0xFF; 8])?;
        }
        gpu.stream.synchronize().map(|()| (elapsed, address))
    };
    let ours = || {
        let (elapsed, _) = timed(&|| Ok(global.get_or_allocate(&queue)?))?;
        context.remove_associated_resources()?;
        Ok(elapsed)
    };
    let baseline = || {
        let (elapsed, address) = timed(&|| {
            driver::allocate(BYTES)
                .and_then(|address| gpu.stream.write(address, &zeros).map(|()| address))
        })?;
        driver::free(address).map(|()| elapsed)
    };
    let times = in_turns(7, ours, baseline)?;
    context.teardown()?;
    Ok(times)
}
