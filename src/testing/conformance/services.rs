//! Scopes, pools, make-ready and the report.

use super::lifecycle::many;
use super::{Fixture, assert_refused, run_on_threads};
use crate::testing::{Adapted, Audit, Faults, Operation, Platform};
use crate::{ErrorKind, Registry, Result};

pub fn a_call_switches_context_at_most_once(platform: &dyn Platform) -> Result<()> {
    let (fixture, callers) = (Fixture::new(platform)?, Fixture::new(platform)?);
    let (globals, program) = many(&fixture, 1000)?;
    let large = fixture.registry.declare("LARGE", vec![1_u8; 3 << 20].as_slice())?;
    let calls: [&dyn Fn() -> Result<()>; 10] = [
        &|| fixture.context.reserve_events(64),
        &|| fixture.context.reserve_queues(0, 64),
        &|| program.add(&fixture.queue, 0, 0, 1),
        &|| fixture.queue.resolve("LARGE").map(drop),
        &|| large.read_vec(&fixture.queue).map(drop),
        &|| {
            fixture
                .queue
                .exclusive(&[&globals[1]], || globals[1].write(&fixture.queue, &[0; 16]).map(drop))
        },
        &|| fixture.queue.resolve("ABSENT").map(drop).or(Ok(())),
        &|| fixture.context.make_ready(),
        &|| fixture.context.remove_associated_resources(),
        &|| fixture.context.report().map(drop),
    ];
    callers.context.scope(|| {
        for (number, call) in calls.iter().enumerate() {
            fixture.audit.take_switches();
            call()?;
            assert!(fixture.audit.take_switches() <= 1, "call {number}");
            callers.audit.take_switches();
            callers.context.scope(|| ())?;
            assert_eq!(
                callers.audit.take_switches(),
                0,
                "call {number} left another context current"
            );
        }
        Ok(())
    })??;
    fixture.context.scope(|| {
        fixture.audit.take_switches();
        calls.iter().try_for_each(|call| call())?;
        assert_eq!(fixture.audit.take_switches(), 0);
        Ok(())
    })??;
    assert!(callers.audit.allocations().is_empty());

    let from_a_new_thread = run_on_threads(1, |_| globals[7].read(&fixture.queue))?;
    assert_eq!(from_a_new_thread, [[8; 16]]);
    fixture.audit.take_switches();
    fixture.context.teardown()?;
    assert!(fixture.audit.take_switches() <= 1);
    fixture.finish().and(callers.finish())
}

pub fn pools_are_reused_and_private(platform: &dyn Platform) -> Result<()> {
    let (native, audit) = (platform.native(1)?, Audit::new());
    let (registry, faults) = (Registry::new(), Faults::new());
    let attach = || {
        let builder = native.builder()?.registry(&registry).queues(3).events(5);
        let audited = builder.wrap(|backend| Adapted::new(backend, audit.clone()));
        audited.wrap(|backend| Adapted::new(backend, faults.clone())).attach()
    };
    faults.fail_nth(2);
    assert_refused(attach(), ErrorKind::Driver);
    audit.assert_all_released();
    assert_eq!((registry.reports()?.len(), audit.take_switches() <= 1), (0, true));

    let context = attach()?;
    assert!(audit.take_switches() <= 1);
    let start = context.report()?;
    assert_eq!((start.queues_pooled, start.events_pooled), (3, audit.events()));
    assert!([0, 5].contains(&start.events_pooled));

    let stranger = Fixture::new(platform)?;
    audit.take_calls();
    for _ in 0..20 {
        let queue = context.create_queue(0)?;
        let event = queue.record()?;
        event.wait()?;
        assert_eq!(context.report()?.queues_in_use, 1);
        let raw = event.raw()?;
        drop(event);
        // An event that is not pooled is destroyed, and the driver may hand its address to anyone.
        assert!(start.events_pooled == 0 || stranger.queue.record()?.raw()? != raw);
        drop(queue);
        context.remove_associated_resources()?;
    }
    let calls = audit.take_calls();
    assert!(!calls.contains_key(&Operation::CreateEvent), "{calls:?}");
    assert!(context.report()?.queues_pooled <= 5);

    let busy = context.create_queue(0)?;
    let (stall, raw) = (native.stall(&busy)?, busy.raw());
    drop(busy);
    assert_ne!(context.create_queue(0)?.raw(), raw, "a queue with work on it is not lent");
    drop(stall);
    context.teardown()?;
    audit.assert_all_released();
    stranger.finish()
}

pub fn make_ready_leaves_no_lazy_work(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let (globals, program) = many(&fixture, 5)?;
    let unbound = fixture.registry.declare("UNBOUND", &3_u32)?;
    fixture.context.make_ready()?;
    fixture.audit.take_calls();
    assert!(program.image.prepare(&fixture.queue)?.event().is_none());
    fixture
        .queue
        .writes()
        .write_at(&globals[0], 0, &[7])
        .write_at(&globals[2], 0, &[8])
        .write_at(&globals[4], 0, &[9])
        .submit()?;
    assert_eq!((unbound.read(&fixture.queue)?, globals[2].read(&fixture.queue)?[0]), (3, 8));
    let calls = fixture.audit.take_calls();
    for lazy in [Operation::Allocate, Operation::LoadScatter, Operation::Symbol, Operation::Zero] {
        assert!(!calls.contains_key(&lazy), "{calls:?}");
    }
    fixture.finish()
}

pub fn the_report_lists_what_is_live(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let name = "odd \"name\"\n\u{1b}[2J";
    let (used, _unused) =
        (fixture.registry.declare(name, &[0_u8; 24])?, fixture.registry.declare("UNUSED", &0_u8)?);
    let (address, _program) = (used.address(&fixture.queue)?, fixture.load(&[])?);
    let report = fixture.context.report()?;
    let [instance] = &report.instances[..] else { panic!("{report}") };
    assert_eq!(
        (&*instance.name, instance.device, instance.address, instance.bytes),
        (name, 0, address, 24)
    );
    assert_eq!((report.blocks, report.modules), (1, 1));
    assert_eq!(report.block_bytes, fixture.audit.allocations()[0].1);
    assert_eq!(report.events_in_use + report.events_pooled, fixture.audit.events());
    assert!(
        report.to_string().contains(r#""odd \"name\"\n\u{1b}[2J" on device 0: 24 bytes"#),
        "{report}"
    );
    assert!(!report.is_empty());
    assert_eq!(
        fixture.registry.reports()?.iter().map(|each| each.instances.len()).collect::<Vec<_>>(),
        [1]
    );
    let registry = fixture.registry.clone();
    fixture.finish()?;
    assert_eq!(registry.reports()?, []);
    Ok(())
}
