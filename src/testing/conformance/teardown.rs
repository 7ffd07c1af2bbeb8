//! Teardown and its hooks.

use std::sync::Arc;
use std::sync::mpsc::channel;

use parking_lot::Mutex;

use super::{Fixture, assert_refused, run_on_threads};
use crate::testing::{Operation, Platform, Stall};
use crate::{Error, ErrorKind, Registry, Result};

pub fn teardown_waits_for_work_and_spares_other_contexts(platform: &dyn Platform) -> Result<()> {
    let (registry, devices) = (Registry::new(), platform.max_devices().min(2));
    let value = registry.declare("VALUE", &1_u32)?;
    let (ending, staying) = (
        Fixture::with_registry(platform, &registry, devices)?,
        Fixture::with_registry(platform, &registry, 1)?,
    );
    value.write(&staying.queue, &5)?;
    let (program, busy) =
        (ending.load(&[("VALUE", 4)])?, ending.native.queue(&ending.context, devices - 1)?);
    program.add(&ending.queue, 0, 0, 1)?;
    let stall = ending.native.stall(&busy)?;
    program.add(&busy, 0, 0, 1)?;
    drop(busy);
    Fixture::assert_waits_for(stall, || ending.context.teardown())?;
    ending.finish()?;
    assert_eq!(value.read(&staying.queue)?, 5);
    staying.finish()
}

pub fn handles_that_outlive_teardown_give_errors(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let value = fixture.registry.declare("VALUE", &1_u32)?;
    let program = fixture.load(&[("VALUE", 4)])?;
    program.add(&fixture.queue, 0, 0, 1)?;
    let event = value.write(&fixture.queue, &9)?;
    fixture.context.make_ready()?;
    fixture.context.teardown()?;

    fixture.audit.take_calls();
    assert_refused(value.address(&fixture.queue), ErrorKind::TornDown);
    assert_refused(value.read(&fixture.queue), ErrorKind::TornDown);
    assert_refused(program.add(&fixture.queue, 0, 0, 1), ErrorKind::TornDown);
    assert_refused(program.image.prepare(&fixture.queue), ErrorKind::TornDown);
    assert_refused(program.image.unload(), ErrorKind::TornDown);
    assert_refused(fixture.context.create_queue(0), ErrorKind::TornDown);
    assert_refused(fixture.context.on_teardown(|_| Ok(())), ErrorKind::TornDown);
    assert_refused(event.raw(), ErrorKind::TornDown);
    assert!(event.is_complete()?);
    drop((program, event));
    assert!(fixture.audit.take_calls().is_empty());

    let fresh = fixture.native.builder()?.registry(&fixture.registry).attach()?;
    assert_eq!(value.read(&fixture.native.queue(&fresh, 0)?)?, 1);
    assert_refused(value.address(&fixture.queue), ErrorKind::TornDown);
    fresh.teardown()?;
    fixture.registry.unregister(&value)?;
    fixture.finish()
}

pub fn hooks_run_last_in_first_out_with_live_globals(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let value = fixture.registry.declare("VALUE", &10_u32)?;
    let (program, seen) = (fixture.load(&[("VALUE", 4)])?, Arc::new(Mutex::new(Vec::new())));
    let hook = |number: u32| {
        let (value, program, seen, audit) =
            (value.clone(), program.clone(), seen.clone(), fixture.audit.clone());
        fixture.context.on_teardown(move |context| {
            audit.take_switches();
            let queue = context.create_queue(0)?;
            program.add(&queue, 0, 0, 1)?;
            seen.lock().push((number, value.read(&queue)?));
            assert_eq!(audit.take_switches(), 0);
            assert_refused(context.teardown(), ErrorKind::WouldDeadlock);
            assert_refused(run_on_threads(1, |_| value.read(&queue)), ErrorKind::TornDown);
            match number {
                2 => Err(Error::new(ErrorKind::InvalidArgument, "the hook's own error")),
                1 => std::panic::resume_unwind(Box::new("the hook's own panic")),
                _ => program.add(&queue, 0, 0, 100),
            }
        })
    };
    let ids = (0..4).map(hook).collect::<Result<Vec<_>>>()?;
    assert!(fixture.context.remove_hook(ids[3])? && !fixture.context.remove_hook(ids[3])?);
    assert_refused(fixture.context.teardown(), ErrorKind::InvalidArgument);
    fixture.audit.assert_all_released();
    fixture.finish()?;
    assert_eq!(*seen.lock(), [(2, 11), (1, 12), (0, 13)]);
    Ok(())
}

pub fn a_failing_release_does_not_stop_the_rest(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    for name in ["A", "B", "C"] {
        fixture.registry.declare_zeroed::<u8>(name, 3 << 20)?.address(&fixture.queue)?;
    }
    fixture.faults.fail_next(Operation::Free, ErrorKind::Driver);
    assert_refused(fixture.context.teardown(), ErrorKind::Driver);
    assert_eq!((fixture.audit.allocations().len(), fixture.audit.events()), (1, 0));
    fixture.finish()
}

pub fn teardown_waits_for_a_prepared_launch(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    fixture.registry.declare("VALUE", &1_u32)?;
    let (program, queue) = (fixture.load(&[("VALUE", 4)])?, fixture.queue.clone());
    let prepared = program.image.prepare(&fixture.queue)?;
    assert_refused(fixture.context.teardown(), ErrorKind::WouldDeadlock);
    assert_refused(program.image.unload(), ErrorKind::WouldDeadlock);
    drop(prepared);

    let ((ready, is_ready), (release, released)) = (channel(), channel::<()>());
    let launcher = std::thread::spawn(move || {
        let _prepared = program.image.prepare(&queue)?;
        ready.send(()).expect("the test waits");
        released.recv().or(Ok::<_, Error>(()))
    });
    is_ready.recv().expect("the launcher prepares");
    Fixture::assert_waits_for(Stall::new(move || drop(release)), || fixture.context.teardown())?;
    launcher.join().expect("the launcher ends")?;
    fixture.finish()
}

pub fn a_guard_tears_down(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let value = fixture.registry.declare("VALUE", &1_u32)?;
    let guard = fixture.context.teardown_on_drop();
    value.write(&fixture.queue, &2)?;
    drop(guard);
    fixture.audit.assert_all_released();

    // Here teardown cannot wait, so the context closes and the next attach releases it.
    let fixture = Fixture::with_registry(platform, &fixture.registry, 1)?;
    let program = fixture.load(&[("VALUE", 4)])?;
    let prepared = program.image.prepare(&fixture.queue)?;
    drop(fixture.context.teardown_on_drop());
    drop(prepared);
    assert_refused(value.read(&fixture.queue), ErrorKind::TornDown);
    assert!(!fixture.audit.allocations().is_empty());
    let fresh = fixture.native.builder()?.registry(&fixture.registry).attach()?;
    fixture.audit.assert_all_released();
    fresh.teardown()
}
