//! What only the host back end can show without a GPU: faults, endings from outside, forks, spans.

mod support;

use std::sync::{Arc, Mutex};

use device_global::host::{self, Module, NativeContext};
use device_global::testing::fixture::get_error_kind;
use device_global::testing::{Adapted, Audit};
use device_global::{Context, ErrorKind, Image, LaunchConfig, Queue, Registry, Result, cuda};
use tracing::span;

fn attach(native: &NativeContext, registry: &Registry) -> Result<(Context, Queue, Audit)> {
    let audit = Audit::new();
    let context = host::builder(native)
        .registry(registry)
        .wrap(|backend| Adapted::new(backend, audit.clone()))
        .attach()?;
    let queue = context.create_queue(0)?;
    Ok((context, queue, audit))
}

fn module() -> Module {
    Module::new().global("VALUE", 4).kernel("add_to_element", |run| {
        run.global::<u32>("VALUE")?.add(run.arg(0)?, 1);
        Ok(())
    })
}

fn add(image: &Image, queue: &Queue, element: usize) -> Result<()> {
    let kernel = image.kernel("add_to_element")?;
    // SAFETY: a host kernel checks every access.
    unsafe { kernel.launch_builder(queue)?.arg(&element).launch(LaunchConfig::for_num_elems(1)) }
}

#[test]
fn a_missing_cuda_driver_is_an_error() {
    // Where there is a driver, it has no such device.
    let error = cuda::primary_context(1 << 20).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::DriverMissing | ErrorKind::Driver), "{error}");
}

#[test]
fn a_second_owner_does_not_replace_the_first() -> Result<()> {
    let (registry, extra) = (Registry::new(), Arc::new(()));
    let builder = host::builder(&NativeContext::new(1)).registry(&registry);
    let context = builder.keep_alive(extra.clone()).attach()?;
    assert_eq!(registry.declare("VALUE", &7_u32)?.read(&context.create_queue(0)?)?, 7);
    assert_eq!(Arc::strong_count(&extra), 2);
    drop(context);
    assert_eq!(Arc::strong_count(&extra), 1);
    Ok(())
}

#[test]
fn a_back_end_that_wrap_does_not_get_back_keeps_its_native_context() {
    let builder = || host::builder(&NativeContext::new(1));
    let mut taken = Vec::new();
    let _panicked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        builder().wrap::<Adapted<Audit>>(|backend| {
            taken.push(backend);
            panic!("it is not given back")
        })
    }));
    drop(builder().wrap(|backend| {
        assert!(taken[0].is_alive());
        Adapted::new(std::mem::replace(&mut taken[0], backend), Audit::new())
    }));
    assert!(taken[0].is_alive());
}

#[test]
fn code_for_another_back_end_is_refused() -> Result<()> {
    let (context, ..) = attach(&NativeContext::new(1), &Registry::new())?;
    assert_eq!(
        get_error_kind(context.load(".version 7.0\n.target sm_50\n")),
        ErrorKind::Unsupported
    );
    assert_eq!(get_error_kind(host::attach(&NativeContext::new(0))), ErrorKind::InvalidArgument);
    Ok(())
}

#[test]
fn after_a_fault_the_first_error_survives_and_teardown_frees_all() -> Result<()> {
    let (native, registry) = (NativeContext::new(1), Registry::new());
    let (value, (context, queue, audit)) =
        (registry.declare("VALUE", &1_u32)?, attach(&native, &registry)?);
    let image = context.load(module())?;
    add(&image, &queue, 1)?;
    for error in [
        value.read(&queue).unwrap_err(),
        value.address(&queue).unwrap_err(),
        context.teardown().unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::DeviceFault);
        assert!(error.to_string().contains("elements 1.. are outside 1"), "{error}");
    }
    audit.assert_all_released();
    assert_eq!(native.allocations(), 0);
    Ok(())
}

#[test]
fn a_context_that_ends_first_is_forgotten_with_no_call() -> Result<()> {
    let (native, registry) = (NativeContext::new(1), Registry::new());
    let (value, (context, queue, audit)) =
        (registry.declare("VALUE", &1_u32)?, attach(&native, &registry)?);
    let image = context.load(module())?;
    add(&image, &queue, 0)?;
    assert_eq!(value.read(&queue)?, 2);
    let hook_state = Arc::new(());
    let held = hook_state.clone();
    context.on_teardown(move |_| panic!("a hook ran with {held:?} in a context that has ended"))?;

    native.end();
    assert_eq!(get_error_kind(value.address(&queue)), ErrorKind::ContextLost);
    audit.take_calls();
    assert_eq!(
        [get_error_kind(add(&image, &queue, 0)), get_error_kind(context.teardown())],
        [ErrorKind::ContextLost; 2]
    );
    registry.unregister(&value)?;
    drop((image, queue));
    assert!(audit.take_calls().is_empty() && context.report()?.is_empty());
    assert_eq!((Arc::strong_count(&hook_state), registry.reports()?.len()), (1, 0));
    Ok(())
}

#[test]
fn teardown_leaves_no_thread_running() -> Result<()> {
    struct SlowToExit(Arc<Mutex<bool>>);
    impl Drop for SlowToExit {
        fn drop(&mut self) {
            std::thread::sleep(std::time::Duration::from_millis(50));
            *self.0.lock().unwrap() = true;
        }
    }
    thread_local!(static AT_EXIT: std::cell::OnceCell<SlowToExit> = const { std::cell::OnceCell::new() });

    let (context, queue, _) = attach(&NativeContext::new(1), &Registry::new())?;
    let exited = Arc::new(Mutex::new(false));
    let flag = exited.clone();
    let module = Module::new().kernel("add_to_element", move |_| {
        AT_EXIT.with(|at_exit| _ = at_exit.set(SlowToExit(flag.clone())));
        Ok(())
    });
    add(&context.load(module)?, &queue, 0)?;
    context.teardown()?;
    assert!(*exited.lock().unwrap());
    Ok(())
}

#[test]
fn a_kernel_may_hold_the_last_handle_of_another_image() -> Result<()> {
    type Ending = fn(&NativeContext, &Context, Image) -> Result<()>;
    let endings: [Ending; 3] = [
        |_, _, image| image.unload(),
        |_, context, _image| context.teardown(),
        |native, _, _image| {
            native.end();
            Ok(())
        },
    ];
    for end in endings {
        let native = NativeContext::new(1);
        let (context, ..) = attach(&native, &Registry::new())?;
        let other = context.load(module())?;
        let image = context.load(Module::new().kernel("holds", move |_| other.raw().map(drop)))?;
        let (ended, result) = std::sync::mpsc::channel();
        std::thread::spawn(move || ended.send(end(&native, &context, image)));
        result.recv_timeout(std::time::Duration::from_secs(20)).expect("it ends")?;
    }
    Ok(())
}

#[test]
fn idle_state_does_not_keep_its_native_context() -> Result<()> {
    let registry = Registry::new();
    let value = registry.declare("VALUE", &1_u32)?;
    for _ in 0..3 {
        let (_, queue, _) = attach(&NativeContext::new(1), &registry)?;
        assert_eq!((value.read(&queue)?, registry.reports()?.len()), (1, 1));
        value.write(&queue, &2)?;
    }
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_forked_child_gets_errors_and_its_drops_do_nothing() {
    support::in_own_process(|| -> Result<()> {
        let (native, registry) = (NativeContext::new(1), Registry::new());
        let (value, (context, queue, audit)) =
            (registry.declare("VALUE", &[1_u32])?, attach(&native, &registry)?);
        let image = context.load(module())?;
        add(&image, &queue, 0)?;
        let mut held = Some((
            context.create_queue(0)?,
            context.load(module())?,
            value.read_async(&queue, 0, vec![0])?,
        ));
        queue.synchronize()?;
        audit.take_calls();
        support::in_fork(|| {
            let errors = [
                get_error_kind(value.address(&queue)),
                get_error_kind(add(&image, &queue, 0)),
                get_error_kind(host::attach(&native)),
                get_error_kind(registry.declare("NEW", &0_u8)),
                get_error_kind(context.remove_associated_resources()),
                get_error_kind(context.teardown()),
            ];
            drop((held.take(), context.teardown_on_drop()));
            errors == [ErrorKind::Forked; 6] && audit.take_calls().is_empty()
        });
        assert_eq!(value.read(&queue)?, [2]);
        context.teardown()
    });
}

#[derive(Clone, Default)]
struct SpanNames(Arc<Mutex<Vec<&'static str>>>);

impl tracing::Subscriber for SpanNames {
    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, span: &span::Attributes<'_>) -> span::Id {
        self.0.lock().unwrap().push(span.metadata().name());
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn event(&self, _: &tracing::Event<'_>) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn spans_cover_the_slow_paths_and_not_a_prepared_launch() {
    support::in_own_process(|| -> Result<()> {
        let (spans, registry) = (SpanNames::default(), Registry::new());
        tracing::subscriber::set_global_default(spans.clone()).unwrap();
        registry.declare("VALUE", &1_u32)?;
        let (context, queue, _) = attach(&NativeContext::new(1), &registry)?;
        let image = context.load(module())?;
        (0..3).try_for_each(|_| add(&image, &queue, 0).and(queue.synchronize()))?;
        context.teardown()?;
        assert_eq!(*spans.0.lock().unwrap(), ["bind", "initialise", "allocate", "teardown"]);
        Ok(())
    });
}

#[test]
fn copy_from_faulted_context_fails_and_delivers_no_other_bytes() -> Result<()> {
    let (registry, natives) = (Registry::new(), [NativeContext::new(1), NativeContext::new(1)]);
    let (value, other) = (registry.declare("VALUE", &1_u32)?, registry.declare("OTHER", &99_u32)?);
    let ((source, from, _), (_, to, _)) =
        (attach(&natives[0], &registry)?, attach(&natives[1], &registry)?);
    // This leaves its bytes in the source's scratch memory.
    other.copy_between(&from, &to)?.wait()?;
    from.synchronize()?;
    let (release, released) = std::sync::mpsc::channel::<()>();
    let released = Mutex::new(released);
    let faulting = source.load(module().kernel("fault", move |run| {
        released.lock().unwrap().recv().unwrap_or_default();
        run.at::<u8>(8, 1).map(drop)
    }))?;
    // SAFETY: a host kernel checks every access.
    unsafe {
        faulting.kernel("fault")?.launch_builder(&from)?.launch(LaunchConfig::for_num_elems(1))
    }?;
    let copied = value.copy_between(&from, &to)?;
    drop(release);
    assert_eq!(
        [get_error_kind(copied.wait()), get_error_kind(value.read(&to))],
        [ErrorKind::DeviceFault; 2]
    );
    Ok(())
}

#[test]
fn holds_under_32_mib_after_large_jobs_globals_and_copies() -> Result<()> {
    const MIB: usize = 1 << 20;
    let native = NativeContext::new(1);
    for _ in 0..20 {
        let registry = Registry::new();
        registry.declare_zeroed::<u8>("JOB", 64 * MIB)?.address(&attach(&native, &registry)?.1)?;
    }
    assert_eq!(native.allocations(), 0);
    let (context, queue, _) = attach(&native, &Registry::new())?;
    let large = context.registry().declare_zeroed::<u8>("LARGE", 512 * MIB)?;
    large.copy_range_to(&queue, 1..260 * MIB, &large, 0)?.wait()?;
    assert!(context.report()?.block_bytes < (512 + 32) * MIB);
    context.registry().declare("SMALL", &1_u32)?.address(&queue)?;
    context.registry().unregister(&large)?;
    assert!(context.report()?.block_bytes < 32 * MIB);
    Ok(())
}
