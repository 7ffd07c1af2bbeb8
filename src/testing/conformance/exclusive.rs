//! Exclusive use.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{Fixture, assert_refused, run_on_threads};
use crate::testing::Platform;
use crate::{AnyGlobal, Error, ErrorKind, Result};

pub fn every_launch_sees_its_own_values(platform: &dyn Platform) -> Result<()> {
    const THREADS: usize = 32;
    const ROUNDS: usize = 1000;
    let (fixture, backlog) = (Fixture::new(platform)?, platform.max_backlog());
    let filter = fixture.registry.declare("FILTER", &0_u32)?;
    let outputs = fixture.registry.declare_zeroed::<u32>("OUTPUTS", THREADS * ROUNDS)?;
    let program = fixture.load(&[("FILTER", 4), ("OUTPUTS", outputs.size())])?;
    run_on_threads(THREADS, |thread| {
        let queue = if thread % 2 == 0 { fixture.create_queue()? } else { fixture.queue.clone() };
        for output in thread * ROUNDS..(thread + 1) * ROUNDS {
            queue.exclusive(&[&filter], || {
                filter.write(&queue, &(output as u32))?;
                program.copy(&queue, (1, 4 * output), (0, 0), 4)
            })?;
            if (output + 1).is_multiple_of(backlog) {
                queue.synchronize()?;
            }
        }
        Ok(())
    })?;
    let wrong = (0..)
        .zip(outputs.read_vec(&fixture.queue)?)
        .filter(|(expected, seen)| expected != seen)
        .count();
    assert_eq!(wrong, 0);
    fixture.finish()
}

pub fn the_device_waits_and_the_host_does_not(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let (value, unrelated) = (
        fixture.registry.declare("VALUE", &[0_u32])?,
        fixture.registry.declare("UNRELATED", &0_u32)?,
    );
    let (first, second, third) =
        (&fixture.queue, &fixture.create_queue()?, &fixture.create_queue()?);
    fixture.context.make_ready()?;
    let seen = fixture.run_while_stalled(first, || {
        first.exclusive(&[&value], || value.write(first, &[1]))?;
        let seen = second.exclusive(&[&value], || value.read_async(second, 0, vec![0]))?;
        third.exclusive(&[&unrelated], || unrelated.write(third, &5))?;
        assert_eq!(unrelated.read(third)?, 5);
        assert!(!seen.event().is_complete()?);
        Ok(seen)
    })?;
    assert_eq!(seen.wait()?, [1]);
    fixture.finish()
}

pub fn plain_copies_stay_outside_a_section(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let (value, user) = (fixture.registry.declare("VALUE", &[0_u32])?, &fixture.queue);
    fixture.context.make_ready()?;
    // The first round is before the global's first exclusive use, and its queue is dropped.
    for written in [1, 2] {
        let copier = fixture.create_queue()?;
        let stall = fixture.native.stall(&copier)?;
        value.write(&copier, &[written])?;
        drop(copier);
        let seen = user.exclusive(&[&value], || value.read_async(user, 0, vec![0]))?;
        Fixture::assert_waits_for(stall, || seen.event().wait())?;
        assert_eq!(seen.wait()?, [written]);
    }

    let copier = fixture.create_queue()?;
    let stall = fixture.native.stall(user)?;
    let seen = user.exclusive(&[&value], || {
        value.write(user, &[3]).and_then(|_| value.read_async(user, 0, vec![0]))
    })?;
    let later = value.write(&copier, &[4])?;
    Fixture::assert_waits_for(stall, || later.wait())?;
    assert_eq!((seen.wait()?, value.read(&copier)?), (vec![3], [4]));
    fixture.finish()
}

pub fn overlapping_sets_do_not_deadlock(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let counters = ["A", "B", "C"]
        .into_iter()
        .map(|name| fixture.registry.declare(name, &0_u32))
        .collect::<Result<Vec<_>>>()?;
    run_on_threads(6, |thread| {
        let queue = fixture.create_queue()?;
        let mut pair = [&counters[thread % 3], &counters[(thread + 1) % 3]];
        pair.rotate_left(thread / 3);
        let set: [&dyn AnyGlobal; 3] = [pair[0], pair[1], pair[0]];
        let increment = || {
            pair.iter().try_for_each(|counter| {
                counter.write(&queue, &(counter.read(&queue)? + 1)).map(drop)
            })
        };
        (0..50).try_for_each(|_| queue.exclusive(&set, increment))
    })?;
    for counter in &counters {
        assert_eq!(counter.read(&fixture.queue)?, 200);
    }
    fixture.finish()
}

pub fn misuse_is_refused_and_failures_release(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let (queue, other_queue) = (&fixture.queue, fixture.create_queue()?);
    let (value, other) =
        (fixture.registry.declare("VALUE", &0_u32)?, fixture.registry.declare("OTHER", &0_u32)?);
    let failed: Result<()> = queue.exclusive(&[&value], || {
        assert_refused(queue.exclusive(&[&other], || Ok(())), ErrorKind::WouldDeadlock);
        assert_refused(other.write(queue, &1), ErrorKind::WouldDeadlock);
        assert_refused(value.write(&other_queue, &1), ErrorKind::WouldDeadlock);
        assert_refused(fixture.context.teardown(), ErrorKind::WouldDeadlock);
        value.write(queue, &1)?;
        Err(Error::new(ErrorKind::InvalidArgument, "the section's own error"))
    });
    assert_refused(failed, ErrorKind::InvalidArgument);
    let panicking =
        || -> Result<()> { std::panic::resume_unwind(Box::new(value.write(queue, &2).is_ok())) };
    assert!(catch_unwind(AssertUnwindSafe(|| queue.exclusive(&[&value], panicking))).is_err());

    let seen = run_on_threads(1, |_| {
        other_queue.exclusive(&[&value, &other], || value.read(&other_queue))
    })?;
    assert_eq!((seen[0], other.read(queue)?), (2, 0));
    fixture.finish()
}
