//! Memory follows what is live.

use super::Fixture;
use crate::testing::Platform;
use crate::testing::adaptor::Operation;
use crate::{Declaration, ErrorKind, Registry, Result};

const MIB: usize = 1 << 20;

pub fn unregistering_frees_large_block_while_small_global_lives(
    platform: &dyn Platform,
) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let large = fixture.registry.register(Declaration::new("LARGE", 3 * MIB + 4))?;
    let small = fixture.registry.declare("SMALL", &7_u32)?;
    large.address(&fixture.queue)?;
    small.address(&fixture.queue)?;
    fixture.registry.unregister(&large)?;
    assert!(fixture.count_allocated_bytes() < MIB, "{}", fixture.context.report()?);
    assert_eq!(small.read(&fixture.queue)?, 7);
    fixture.finish()
}

pub fn unreachable_values_are_freed(platform: &dyn Platform) -> Result<()> {
    let Fixture { registry, audit, queue, context, native, .. } = Fixture::new(platform)?;
    registry.declare("VALUE", &7_u32)?.address(&queue)?;
    drop((context, registry, queue));
    // Dropping a queue never waits, so the next job's attach finishes the teardown.
    native.builder()?.registry(&Registry::new()).attach()?.teardown()?;
    audit.assert_all_released();
    Ok(())
}

pub fn allocation_frees_idle_memory_and_retries(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let (queue, row) = (&fixture.queue, fixture.registry.declare_zeroed::<u8>("ROW", MIB / 2)?);
    row.copy_range_to(queue, 1..MIB / 2, &row, 0)?.wait()?;
    let large = fixture.registry.declare_zeroed::<u8>("LARGE", 2 * MIB)?;
    let allocate = || {
        fixture.inject_fault(Operation::Allocate, ErrorKind::OutOfMemory, || large.address(queue))
    };
    assert_eq!(fixture.count_calls(Operation::Free, allocate)?, 1);
    fixture.finish()
}

pub fn reloading_by_drop_holds_memory_flat(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let count = fixture.registry.declare("COUNT", &0_u32)?;
    for _ in 0..5 {
        fixture.load(&[("COUNT", 4)])?.add(&fixture.queue, 0, 0, 1)?;
        assert_eq!(fixture.context.report()?.modules, 1);
    }
    assert_eq!(count.read(&fixture.queue)?, 5);
    fixture.finish()
}

pub fn dropping_handles_does_not_wait(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let count = fixture.registry.declare("COUNT", &0_u32)?;
    let (program, queue) = (fixture.load(&[("COUNT", 4)])?, fixture.create_queue()?);
    fixture.context.make_ready()?;
    let event = fixture.run_while_stalled(&fixture.queue, || {
        program.add(&fixture.queue, 0, 0, 1)?;
        let event = fixture.queue.record()?;
        drop((program, queue.after([&event])?.record()?));
        drop(queue);
        Ok(event)
    })?;
    assert_eq!(count.read(fixture.queue.after([&event])?)?, 1);
    fixture.finish()
}
