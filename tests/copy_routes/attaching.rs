//! The edges of attaching and of teardown.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use device_global::backend::{
    Backend, Info, NativeQueue, RawEvent, RawModule, Submission, Symbol, Transfer,
};
use device_global::testing::HostPlatform::{Minimal, Plain};

use super::*;

/// A back end that is only a description.
struct Described(Info);

// SAFETY: it never takes work.
unsafe impl Backend for Described {
    fn info(&self) -> Info {
        self.0.clone()
    }
    fn allocate(&self, _: usize, _: usize, _: Placement) -> Result<u64> {
        unreachable!()
    }
    unsafe fn free(&self, _: usize, _: u64, _: Placement) -> Result<()> {
        unreachable!()
    }
    unsafe fn copy(&self, _: Submission<'_>, _: &Transfer) -> Result<()> {
        unreachable!()
    }
    unsafe fn record(&self, _: RawQueue, _: &mut RawEvent) -> Result<()> {
        unreachable!()
    }
    unsafe fn wait(&self, _: RawQueue, _: RawEvent) -> Result<()> {
        unreachable!()
    }
    unsafe fn is_complete(&self, _: RawEvent) -> Result<bool> {
        unreachable!()
    }
    unsafe fn block_on(&self, _: RawEvent) -> Result<()> {
        unreachable!()
    }
    unsafe fn destroy_event(&self, _: RawEvent) -> Result<()> {
        unreachable!()
    }
    unsafe fn symbol(&self, _: RawModule, _: usize, _: &std::ffi::CStr) -> Result<Option<Symbol>> {
        unreachable!()
    }
}

fn attach_described(
    name: &'static str,
    identity: u64,
    change: impl FnOnce(&mut Info),
) -> Result<Context> {
    let mut info = Info::new(name, identity, 3);
    change(&mut info);
    ContextBuilder::new(Described(info)).registry(&Registry::new()).attach()
}

#[test]
fn back_end_needs_a_device_and_an_alignment() -> Result<()> {
    assert_eq!(
        get_error_kind(attach_described("bad", 1, |info| info.devices = 0)),
        ErrorKind::InvalidArgument
    );
    assert_eq!(
        get_error_kind(attach_described("bad", 1, |info| info.alignment = 3)),
        ErrorKind::InvalidArgument
    );
    let context = attach_described("good", 1, |_| {})?;
    assert_eq!((context.backend_name(), context.device_count()), ("good", 3));
    context.teardown()
}

#[test]
fn new_identity_at_same_handle_ends_only_old_context() -> Result<()> {
    let at = |name, identity, handle| attach_described(name, identity, |info| info.handle = handle);
    let old = at("reusing", 1, 7)?;
    let others =
        [at("reusing", 2, 8)?, at("reusing", 3, 0)?, at("reusing", 4, 0)?, at("other", 5, 7)?];
    let _same_identity = at("reusing", 1, 7)?;
    old.scope(|| ())?;
    let new = at("reusing", 6, 7)?;
    assert_eq!(get_error_kind(old.scope(|| ())), ErrorKind::ContextLost);
    others.iter().chain([&new]).try_for_each(Context::teardown)
}

#[test]
fn failed_attach_leaves_nothing() -> Result<()> {
    let (platform, faults) = (SteppedPlatform::new(Plain), Faults::new());
    let (native, registry) = (platform.native(2)?, Registry::new());
    for failing in 0.. {
        faults.fail_nth(failing);
        let builder = native.builder()?.registry(&registry).queues(2).events(2);
        if let Ok(context) = builder.wrap(|backend| Adapted::new(backend, faults.clone())).attach()
        {
            assert_eq!((faults.disarm(), platform.resources()), (None, 6));
            return context.teardown();
        }
        assert_eq!((platform.resources(), registry.reports()?), (0, vec![]));
    }
    Ok(())
}

/// Drops a guard while teardown cannot wait, and gives the fixture with nothing released.
fn defer_teardown() -> Result<TracedFixture> {
    let fixture = TracedFixture::new(Plain)?;
    fixture.create_instance("VALUE", 4)?;
    fixture.capture(|| {
        drop(fixture.context.teardown_on_drop());
        Ok(())
    })?;
    assert_eq!(get_error_kind(fixture.queue.record()), ErrorKind::TornDown);
    assert_eq!(fixture.audit.allocations().len(), 1);
    Ok(fixture)
}

#[test]
fn deferred_teardown_ends_with_the_last_handle() -> Result<()> {
    let Fixture { queue, context, audit, native: _native, registry: _registry, .. } =
        defer_teardown()?.inner;
    drop((queue, context));
    audit.assert_all_released();
    Ok(())
}

#[test]
fn deferred_teardown_ends_when_its_own_native_context_is_attached_again() -> Result<()> {
    let fixture = defer_teardown()?;
    TracedFixture::new(Plain)?.finish()?;
    assert_eq!(fixture.audit.allocations().len(), 1);
    let again = fixture.builder()?.attach()?;
    fixture.audit.assert_all_released();
    again.teardown()
}

#[test]
fn hook_that_attaches_gets_its_own_context_only_under_its_own_registry() -> Result<()> {
    let fixture = TracedFixture::new(Plain)?;
    let global = fixture.create_instance("VALUE", 4)?;
    global.write(&fixture.queue, &[1; 4])?;
    let builders = [fixture.builder()?, fixture.native.builder()?.registry(&Registry::new())];
    let builders = Mutex::new(builders);
    fixture.context.on_teardown(move |context| {
        assert_eq!(get_error_kind(context.teardown()), ErrorKind::WouldDeadlock);
        let [same, other] = builders.into_inner().unwrap().map(ContextBuilder::attach);
        assert_eq!(global.read_vec(&same?.create_queue(0)?)?, [1; 4]);
        assert_eq!(get_error_kind(other?.find("VALUE")), ErrorKind::NotFound);
        Ok(())
    })?;
    fixture.finish()
}

#[test]
fn registry_reports_its_own_contexts() -> Result<()> {
    let (fixture, other) = (TracedFixture::new(Plain)?, TracedFixture::new(Plain)?);
    fixture.create_instance("VALUE", 12)?;
    let report = fixture.context.report()?;
    assert_eq!(fixture.registry.reports()?, std::slice::from_ref(&report));
    let text = report.to_string();
    assert!(text.starts_with("stepped context"));
    assert!(text.contains("globals: 1 (12 bytes)") && text.contains("\"VALUE\" on device 0"));
    fixture.finish().and(other.finish())
}

/// Fails every record while its flag is set.
struct NoRecords(Arc<AtomicBool>);

impl Adaptor for NoRecords {
    fn before(&self, call: &Call<'_>) -> Result<()> {
        match call.operation == Operation::Record && self.0.load(Relaxed) {
            true => Err(device_global::Error::new(ErrorKind::Driver, "no")),
            false => Ok(()),
        }
    }
}

#[test]
fn work_that_cannot_be_waited_for_stops_the_context() -> Result<()> {
    let (native, registry) = (SteppedPlatform::new(Plain).native(1)?, Registry::new());
    let builder = native.builder()?.registry(&registry);
    let always = NoRecords(Arc::new(true.into()));
    let context = builder.wrap(|backend| Adapted::new(backend, always)).attach()?;
    let (queue, global) = (context.create_queue(0)?, registry.declare("VALUE", &[1_u8; 99])?);
    assert!(global.address(&queue).is_err());
    assert_eq!(
        [get_error_kind(queue.record()), get_error_kind(context.teardown())],
        [ErrorKind::DeviceFault; 2]
    );
    assert!(context.report()?.is_empty());
    Ok(())
}

#[test]
fn dropped_queue_without_end_event_is_waited_for_or_else_nothing_is_freed() -> Result<()> {
    for kind in ["pooled", "owned", "borrowed"] {
        let (platform, fails) = (SteppedPlatform::new(Minimal), Arc::new(AtomicBool::new(false)));
        let native = platform.native(1)?;
        let builder = native.builder()?.registry(&Registry::new());
        let context =
            builder.wrap(|backend| Adapted::new(backend, NoRecords(fails.clone()))).attach()?;
        let lender = native.builder()?.registry(&Registry::new()).attach()?.create_queue(0)?;
        let queue = match kind {
            "pooled" => context.create_queue(0)?,
            "owned" => native.queue(&context, 0)?,
            // SAFETY: `lender` keeps the queue valid.
            _ => unsafe { context.adopt_queue(NativeQueue::new(lender.raw(), 0)) }?,
        };
        let program = Program::default().variable("COUNT", [0; 4]);
        let program = Programmed::load(&*native, &context, &program)?;
        program.add(&queue, 0, 0, 1)?;
        fails.store(true, Relaxed);
        drop(queue);
        fails.store(false, Relaxed);
        assert_eq!(context.teardown().is_ok(), kind != "borrowed");
        lender.context().teardown()?;
        assert_eq!(platform.violations(), [""; 0]);
        assert_eq!(platform.resources() == 0, kind != "borrowed");
    }
    Ok(())
}

#[test]
fn hook_may_leave_another_context_current() -> Result<()> {
    let fixture = TracedFixture::new(Plain)?;
    fixture.create_instance("VALUE", 4)?;
    for _ in 0..2 {
        let (other, audit) = (fixture.platform.native(1)?, fixture.audit.clone());
        fixture.context.on_teardown(move |context| {
            audit.take_switches();
            context.scope(|| ())?;
            assert_eq!(audit.take_switches(), 0, "a hook's context is current");
            drop(other.builder()?.wrap(|backend| {
                backend.enter().unwrap();
                Adapted::new(backend, Audit::new())
            }));
            Ok(())
        })?;
    }
    fixture.finish()
}

#[test]
fn hook_whose_panic_panics_again_leaves_the_context_closed() -> Result<()> {
    struct Payload;
    impl Drop for Payload {
        fn drop(&mut self) {
            panic!("again");
        }
    }
    let fixture = TracedFixture::new(Plain)?;
    fixture.context.on_teardown(|_| std::panic::panic_any(Payload))?;
    assert_eq!(get_error_kind(fixture.context.teardown()), ErrorKind::Panicked);
    assert_eq!(get_error_kind(fixture.context.create_queue(0)), ErrorKind::TornDown);
    fixture.finish()
}

#[test]
fn debug_output_describes_handles() -> Result<()> {
    let fixture = TracedFixture::new(Plain)?;
    let image = fixture.declare_and_load("G", &[(4, 0)])?.image;
    let printed = [
        (format!("{:?}", fixture.context), "stepped"),
        (format!("{:?}", fixture.builder()?), "stepped"),
        (format!("{:?}", fixture.registry), "globals: 1"),
        (format!("{:?}", fixture.queue), "device: 0"),
        (format!("{:?}", fixture.queue.record()?), "RawEvent"),
        (format!("{image:?}"), "slots: 1"),
        (format!("{:?}", image.prepare(&fixture.queue)?), "Event"),
    ];
    printed.iter().for_each(|(text, part)| assert!(text.contains(part), "{text}"));
    fixture.finish()
}

#[test]
fn static_has_name_and_size_without_context() {
    device_global::device_global! { static WEIGHTS: [f32; 3]; }
    assert_eq!((WEIGHTS.name(), WEIGHTS.size(), WEIGHTS.len()), ("WEIGHTS", 12, 3));
}
