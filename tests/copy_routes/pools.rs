//! Queues, events and library handles are reused, and lists of them stay short and cheap.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use device_global::HandleKind;
use device_global::testing::HostPlatform::{Minimal, Plain};

use super::*;

fn pooled(context: &Context) -> Result<(usize, usize, usize)> {
    let report = context.report()?;
    Ok((report.queues_in_use, report.queues_pooled, report.events_pooled))
}

#[test]
fn reserve_fills_pools_for_each_device() -> Result<()> {
    let fixture = TracedFixture::new(Plain)?;
    fixture.context.reserve_queues(1, 3)?;
    fixture.context.reserve_queues(1, 2)?;
    fixture.context.reserve_events(4)?;
    fixture.context.reserve_events(1)?;
    assert_eq!(pooled(&fixture.context)?, (1, 3, 4));
    assert_eq!(pooled(&fixture.builder()?.queues(2).events(5).attach()?)?, (1, 5, 5));
    assert_eq!(fixture.count_calls(Operation::CreateQueue, || fixture.context.create_queue(1))?, 0);
    assert_eq!(get_error_kind(fixture.context.reserve_queues(2, 1)), ErrorKind::InvalidArgument);
    assert_eq!(get_error_kind(fixture.context.create_queue(2)), ErrorKind::InvalidArgument);
    fixture.finish()?;

    let fixture = TracedFixture::new(Minimal)?;
    fixture.context.reserve_events(4)?;
    assert_eq!(pooled(&fixture.context)?, (0, 0, 0));
    fixture.finish()
}

#[test]
fn reuses_dropped_queue_only_after_its_work_has_ended() -> Result<()> {
    let fixture = TracedFixture::new(Plain)?;
    let (global, busy) = (fixture.create_instance("VALUE", 4)?, fixture.context.create_queue(0)?);
    global.write(&busy, &[1; 4])?;
    let raw = busy.raw();
    drop(busy);
    let other = fixture.context.create_queue(0)?;
    assert_ne!(other.raw(), raw);
    fixture.run_all_work();
    assert_eq!(fixture.context.create_queue(0)?.raw(), raw);
    assert_eq!(
        fixture.count_calls(Operation::Record, || fixture.context.create_queue(0).map(drop))?,
        0
    );
    fixture.finish()
}

#[test]
fn writes_reuse_one_event_and_held_events_are_counted() -> Result<()> {
    let fixture = TracedFixture::new(Plain)?;
    let global = fixture.create_instance("VALUE", 4)?;
    global.write(&fixture.queue, &[1; 4])?;
    let write = |_| global.write(&fixture.queue, &[1; 4]);
    assert_eq!(
        fixture
            .count_calls(Operation::CreateEvent, || (0..9).try_for_each(|n| write(n).map(drop)))?,
        0
    );
    let held = (0..3).map(write).collect::<Result<Vec<_>>>()?;
    assert_ne!(held[0].raw()?, held[1].raw()?);
    assert_eq!(fixture.context.report()?.events_in_use, 3);
    held[2].wait()?;
    assert_eq!(fixture.count_calls(Operation::Wait, || fixture.queue.after([&held[2]]))?, 0);
    assert_eq!(fixture.count_calls(Operation::BlockOn, || held[2].wait())?, 0);
    assert_eq!(fixture.count_calls(Operation::IsComplete, || held[2].is_complete())?, 0);
    fixture.finish()
}

/// Makes 256 things that each hold an event. Unfinished, they cost few queries each; finished, they
/// hold few events.
fn check_sweeping(make: impl Fn(&TracedFixture, usize) -> Result<()>) -> Result<()> {
    let fixture = TracedFixture::new(Minimal)?;
    let all = |finish: bool, first: usize| {
        (first..first + 256).try_for_each(|number| {
            make(&fixture, number).map(|()| {
                if finish {
                    fixture.run_all_work()
                }
            })
        })
    };
    all(true, 0)?;
    let events = fixture.audit.events();
    assert!(events <= 40, "{events} events");
    let queries = fixture.count_calls(Operation::IsComplete, || all(false, 256))?;
    assert!(queries <= 6 * 256, "{queries} queries");
    fixture.finish()
}

#[test]
fn init_events_are_swept() -> Result<()> {
    check_sweeping(|fixture, number| {
        fixture.declare(&format!("G{number}"), 4, 0)?.address(&fixture.queue).map(drop)
    })
}

#[test]
fn events_of_dropped_queues_are_swept() -> Result<()> {
    check_sweeping(|fixture, number| {
        let global = if number == 0 {
            fixture.create_instance("VALUE", 4)
        } else {
            fixture.registry.find("VALUE")
        }?;
        let queue = fixture.native.queue(&fixture.context, 0)?;
        global.copy_range_to(&queue, 0..1, &global, 1).map(drop)
    })
}

#[test]
fn sources_of_writes_are_swept() -> Result<()> {
    check_sweeping(|fixture, number| {
        let global = if number == 0 {
            fixture.create_instance("VALUE", 4)
        } else {
            fixture.registry.find("VALUE")
        }?;
        global.write(&fixture.queue, &[1; 4]).map(drop)
    })
}

#[test]
fn exclusive_use_waits_only_for_queues_that_copied_its_globals() -> Result<()> {
    let fixture = TracedFixture::new(Plain)?;
    let (ours, theirs) =
        (fixture.create_instance("OURS", 4)?, fixture.create_instance("THEIRS", 4)?);
    let queues = (0..5).map(|_| fixture.context.create_queue(0)).collect::<Result<Vec<_>>>()?;
    for (number, queue) in queues.iter().enumerate() {
        if number < 2 { &ours } else { &theirs }.write(queue, &[1; 4])?;
    }
    let waits =
        || fixture.count_calls(Operation::Wait, || fixture.queue.exclusive(&[&ours], || Ok(())));
    assert_eq!([waits()?, waits()?], [2, 0]);
    fixture.finish()
}

#[derive(Clone, Default)]
struct Numbered {
    made: Arc<AtomicUsize>,
    bound: Arc<AtomicUsize>,
}

impl HandleKind for Numbered {
    type Handle = usize;

    fn create(&self, _: &Context, _: usize) -> Result<usize> {
        Ok(self.made.fetch_add(1, Relaxed))
    }

    fn set_queue(&self, _: &mut usize, _: &Queue) -> Result<()> {
        self.bound.fetch_add(1, Relaxed);
        Ok(())
    }

    fn destroy(&self, _: usize) -> Result<()> {
        Ok(())
    }
}

#[test]
fn thread_reuses_last_handle_on_each_device_without_driver_call() -> Result<()> {
    let (fixture, kind) = (TracedFixture::new(Plain)?, Numbered::default());
    let cache = fixture.context.handle_cache(kind.clone(), 3)?;
    for device in 0..2 {
        let queue = fixture.context.create_queue(device)?;
        let leases = (0..3).map(|_| cache.lease(&queue)).collect::<Result<Vec<_>>>()?;
        let last = *leases[2];
        assert_eq!(
            super::get_error_kind(cache.lease_within(&queue, Duration::from_millis(1))),
            ErrorKind::Exhausted
        );
        drop(leases);
        let again = || cache.lease(&queue).map(|lease| assert_eq!(*lease, last));
        assert_eq!(fixture.count_calls(Operation::Enter, again)?, 0);
    }
    assert_eq!((kind.made.load(Relaxed), kind.bound.load(Relaxed)), (6, 6));
    fixture.finish()
}

#[test]
fn auxiliary_queues_return_to_pool() -> Result<()> {
    let fixture = TracedFixture::new(Plain)?;
    fixture.context.make_ready()?;
    assert_eq!(fixture.count_calls(Operation::CreateQueue, || fixture.context.make_ready())?, 0);
    assert_eq!(fixture.context.report()?.queues_in_use, 1);
    fixture.finish()
}

#[test]
fn handle_work_on_new_queue_waits_for_work_on_last_queue() -> Result<()> {
    for is_last_queue_dropped in [false, true] {
        let fixture = TracedFixture::new(Plain)?;
        let (cache, first) =
            (fixture.context.handle_cache(Numbered::default(), 1)?, fixture.create_queue()?);
        drop(cache.lease(&first)?);
        let stall = fixture.native.stall(&first)?;
        let _first = (!is_last_queue_dropped).then_some(first);
        drop(cache.lease(&fixture.queue)?);
        let later_work = fixture.queue.record()?;
        fixture.run_all_work();
        assert!(!later_work.is_complete()?);
        drop(stall);
        later_work.wait()?;
        fixture.finish()?;
    }
    Ok(())
}
