//! The rows for copies, batches and exclusive use.

use std::sync::Mutex;

use device_global::{AnyGlobal, Global, Registry};

use crate::program::{Gpu, ONE_THREAD, Twins};
use crate::support::driver::{self, Stream};
use crate::support::{AnyResult, Dice, Times, in_turns, on_threads, time};
use crate::warm::steps;

const STEPS: usize = 100;

/// Reads the globals of one step.
type Reader<'a> = dyn Fn(&[(usize, u64)], &mut [u64]) -> AnyResult + 'a;

fn words(twins: &Twins) -> AnyResult<Vec<Global<u64>>> {
    Ok(twins.globals.iter().map(Global::cast).collect::<Result<_, _>>()?)
}

/// For each step of a round, `count` globals drawn at random, with a value for each.
fn draws(dice: &mut Dice, count: usize) -> Vec<Vec<(usize, u64)>> {
    (0..STEPS).map(|_| (0..count).map(|_| (dice.below(1000), dice.next())).collect()).collect()
}

pub fn write(gpu: &Gpu, count: usize) -> AnyResult<Times> {
    let twins = Twins::new(gpu, 8)?;
    let (globals, queue, kernel) = (words(&twins)?, &twins.queue, twins.image.kernel("touch")?);
    let (mut our_dice, mut their_dice, mut expected) =
        (Dice(2), Dice(2), (1..=1000).collect::<Vec<u64>>());
    let ours = || {
        let draws = draws(&mut our_dice, count);
        draws.iter().flatten().for_each(|&(global, value)| expected[global] = value);
        steps(gpu, STEPS, |step| {
            if let [(global, value)] = &draws[step][..] {
                globals[*global].write(queue, value)?;
            } else {
                let mut batch = queue.writes();
                for (global, value) in &draws[step] {
                    batch.write(&globals[*global], value);
                }
                batch.submit()?;
            }
            // SAFETY: the kernel takes one word.
            Ok(unsafe { kernel.launch_builder(queue)?.arg(&0_u64).launch(ONE_THREAD) }?)
        })
    };
    let baseline = || {
        let draws = draws(&mut their_dice, count);
        steps(gpu, STEPS, |step| {
            let mut writes = draws[step].iter();
            writes.try_for_each(|(global, value)| {
                gpu.stream.write(twins.plain.addresses[*global], &value.to_ne_bytes())
            })?;
            gpu.stream.launch(twins.theirs.touch, 0)
        })
    };
    let times = in_turns(if count < 64 { 201 } else { 41 }, ours, baseline)?;
    for ((global, &plain), &expected) in globals.iter().zip(&twins.plain.addresses).zip(&expected) {
        assert_eq!((global.read(queue)?, driver::read_word(plain)?), (expected, expected));
    }
    assert_eq!([twins.ours.out()?, twins.theirs.out()?], [expected[0] + expected[999]; 2]);
    twins.finish().map(|()| times)
}

pub fn read(gpu: &Gpu, count: usize) -> AnyResult<Times> {
    let twins = Twins::new(gpu, 8)?;
    let (globals, queue) = (words(&twins)?, &twins.queue);
    let round = |dice: &mut Dice, read: &Reader<'_>| {
        let (draws, mut seen) = (draws(dice, count), vec![0; STEPS * count]);
        let elapsed = time(STEPS, || {
            draws.iter().zip(seen.chunks_mut(count)).try_for_each(|(draw, seen)| read(draw, seen))
        })?;
        assert!(
            draws.iter().flatten().zip(seen).all(|(&(global, _), seen)| seen == global as u64 + 1)
        );
        Ok(elapsed)
    };
    let ours = |draw: &[(usize, u64)], seen: &mut [u64]| {
        if let [(global, _)] = draw {
            return Ok(globals[*global].read_into(queue, &mut seen[0])?);
        }
        let mut batch = queue.reads();
        for ((global, _), seen) in draw.iter().zip(seen) {
            batch.read(&globals[*global], seen);
        }
        Ok(batch.wait()?)
    };
    let baseline = |draw: &[(usize, u64)], seen: &mut [u64]| {
        draw.iter().zip(seen).try_for_each(|((global, _), seen)| {
            driver::read_word(twins.plain.addresses[*global]).map(|word| *seen = word)
        })
    };
    let (mut our_dice, mut their_dice) = (Dice(3), Dice(3));
    let times = in_turns(
        if count == 1 { 101 } else { 11 },
        || round(&mut our_dice, &ours),
        || round(&mut their_dice, &baseline),
    )?;
    twins.finish().map(|()| times)
}

pub fn exclusive(gpu: &Gpu) -> AnyResult<Times> {
    const THREADS: usize = 16;
    const USES: usize = 250;
    let twins = Twins::new(gpu, 8)?;
    let (globals, kernel, lock) = (words(&twins)?, twins.image.kernel("check")?, Mutex::new(()));
    let queues = (0..THREADS)
        .map(|_| twins.queue.context().create_queue(0))
        .collect::<Result<Vec<_>, _>>()?;
    let set: Vec<&(dyn AnyGlobal + Sync)> = globals[..4].iter().map(|global| global as _).collect();
    let all_threads = |one_use: &(dyn Fn(usize, u64) -> AnyResult + Sync)| {
        let elapsed = on_threads(THREADS, |thread| {
            gpu.native.bind_to_thread()?;
            (0..USES).try_for_each(|number| one_use(thread, (thread * USES + number) as u64))?;
            Stream(queues[thread].raw().0).synchronize()
        })?;
        Ok(elapsed / (THREADS * USES) as f64)
    };
    let ours = |thread: usize, value: u64| {
        let queue = &queues[thread];
        Ok(queue.exclusive(&[set[0], set[1], set[2], set[3]], || {
            let mut batch = queue.writes();
            for global in &globals[..4] {
                batch.write(global, &value);
            }
            batch.submit()?;
            // SAFETY: the kernel takes one word.
            unsafe { kernel.launch_builder(queue)?.arg(&value).launch(ONE_THREAD) }
        })?)
    };
    let baseline = |thread: usize, value: u64| {
        let (stream, _held) = (Stream(queues[thread].raw().0), lock.lock());
        twins.plain.addresses[..4]
            .iter()
            .try_for_each(|&address| stream.write(address, &value.to_ne_bytes()))?;
        stream.launch(twins.theirs.check, value)?;
        stream.synchronize()
    };
    let times = in_turns(9, || all_threads(&ours), || all_threads(&baseline))?;
    assert_eq!(
        (twins.ours.out()?, twins.theirs.out()?),
        (0, 0),
        "a kernel saw another thread's values"
    );
    twins.finish().map(|()| times)
}

pub fn upload(gpu: &Gpu) -> AnyResult<Times> {
    const WORDS: usize = 32 << 20;
    let registry = Registry::new();
    let (global, (context, queue)) =
        (registry.declare_zeroed::<u64>("LARGE", WORDS)?, gpu.attach(&registry)?);
    let (plain, mut dice) = (driver::allocate(8 * WORDS)?, Dice(4));
    let source: Vec<u64> = (0..WORDS).map(|_| dice.next()).collect();
    let ours = || time(1, || Ok(global.write_blocking(&queue, &source)?));
    let baseline =
        || steps(gpu, 1, |_| gpu.stream.write(plain, device_global::bytemuck::cast_slice(&source)));
    let times = in_turns(7, ours, baseline)?;
    assert!(global.read_vec(&queue)? == source);
    // SAFETY: the baseline's memory is as large as the global, and is freed after the read.
    unsafe { global.copy_from_address(&queue, 0, plain, 8 * WORDS)? };
    assert!(global.read_vec(&queue)? == source);
    context.teardown()?;
    driver::free(plain).map(|()| times)
}
