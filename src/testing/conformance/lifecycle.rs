//! The life of a global, from declaration to removal.

use super::{Fixture, assert_refused, pattern, run_on_threads};
use crate::testing::{Operation, Platform, Program, Programmed};
use crate::{Declaration, ErrorKind, Global, Registry, Result, device_global};

pub fn modules_share_one_value_at_one_address(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let (queue, other_queue) = (&fixture.queue, fixture.create_queue()?);
    let value = fixture.registry.declare("VALUE", &0_u32)?;
    let seen = fixture.registry.declare("SEEN", &0_u32)?;
    let address = fixture.registry.declare("ADDRESS", &0_u64)?;
    fixture.load(&[("VALUE", 4)])?.add(queue, 0, 0, 7)?;

    let later = fixture.load(&[("SEEN", 4), ("ADDRESS", 8), ("VALUE", 4)])?;
    later.copy(other_queue.after([&queue.record()?])?, (0, 0), (2, 0), 4)?;
    later.locate(&other_queue, 1, 2)?;
    assert_eq!(seen.read(&other_queue)?, 7);
    assert_eq!(address.read(&other_queue)?, value.get_or_allocate(queue)?);
    assert_eq!(other_queue.resolve("VALUE")?, value.address(queue)?);
    fixture.finish()
}

pub fn each_device_and_context_starts_from_the_initial_value(
    platform: &dyn Platform,
) -> Result<()> {
    let (registry, devices) = (Registry::new(), platform.max_devices().min(2));
    let value = registry.declare("VALUE", &10_u32)?;
    let (first, second) = (
        Fixture::with_registry(platform, &registry, devices)?,
        Fixture::with_registry(platform, &registry, 1)?,
    );
    let program = first.load(&[("VALUE", 4)])?;
    value.write(&first.queue, &3)?;
    assert_eq!(value.read(&second.queue)?, 10);
    for device in 1..devices {
        let queue = first.native.queue(&first.context, device)?;
        program.add(&queue, 0, 0, 1)?;
        assert_eq!(value.read(&queue)?, 11);
    }
    assert_eq!(value.read(&first.queue)?, 3);
    assert_refused(program.add(&second.queue, 0, 0, 1), ErrorKind::WrongContext);
    assert_refused(first.context.create_queue(devices), ErrorKind::InvalidArgument);
    first.finish().and(second.finish())
}

pub fn declaring_calls_no_driver_and_racing_threads_make_one_instance(
    platform: &dyn Platform,
) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let program = fixture.load(&[("COUNT", 4)])?;
    fixture.audit.take_calls();
    let count = fixture.registry.declare("COUNT", &100_u32)?;
    assert!(fixture.audit.take_calls().is_empty());

    let addresses = run_on_threads(8, |thread| {
        let queue = fixture.create_queue()?;
        let early = (thread % 2 == 0).then(|| count.address(&queue)).transpose()?;
        program.add(&queue, 0, 0, 1)?;
        queue.synchronize()?;
        early.map_or_else(|| count.address(&queue), Ok)
    })?;
    assert!(addresses.iter().all(|&address| address == addresses[0]));
    assert_eq!(count.read(&fixture.queue)?, 108);
    assert_eq!(fixture.context.report()?.instances.len(), 1);
    fixture.finish()
}

pub fn instances_are_aligned_and_initialised_in_reused_memory(
    platform: &dyn Platform,
) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    for round in 0..3 {
        let mut globals = Vec::new();
        for shift in 0..=12_u64 {
            let size = [1, 3, 64, 100, 4096, 5000][(shift + round) as usize % 6];
            let mut source =
                if (shift + round) % 2 == 0 { pattern(size, shift) } else { vec![0; size] };
            let declaration =
                Declaration::new(&format!("G{shift}"), size).initial(&*source).align(1 << shift);
            let expected = source.clone();
            globals.push((fixture.registry.register(declaration)?, expected, 1 << shift));
            source.fill(0xEE);
        }
        if round == 1 {
            fixture.context.make_ready()?;
        }
        for (global, expected, alignment) in &globals {
            assert_eq!(global.address(&fixture.queue)? % alignment, 0);
            assert_eq!(&global.read_vec(&fixture.queue)?, expected);
            global.write(&fixture.queue, &vec![0xFF; expected.len()])?;
        }
        globals.iter().try_for_each(|(global, ..)| fixture.registry.unregister(global))?;
    }
    fixture.finish()
}

pub fn zeros_are_not_uploaded(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let zeros = fixture.registry.declare_zeroed::<u64>("ZEROS", 3 << 20)?;
    fixture.audit.take_calls();
    zeros.address(&fixture.queue)?;
    // A back end that cannot zero gets one page, which is then doubled on the device.
    let copies = fixture.audit.take_calls().get(&Operation::Copy).copied().unwrap_or(0);
    assert!(copies <= 14, "{copies} copies");
    assert!(zeros.read_vec(&fixture.queue)? == vec![0; 3 << 20]);
    fixture.finish()
}

pub fn an_untouched_static_reaches_its_kernel(platform: &dyn Platform) -> Result<()> {
    #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C, align(64))]
    struct Wide([u32; 16]);
    device_global! {
        static CONFORMANCE_WIDE: Wide = Wide([1; 16]);
        static CONFORMANCE_SEEN: u64;
    }
    let fixture = Fixture::with_registry(platform, Registry::global(), 1)?;
    let program = fixture.load(&[("CONFORMANCE_SEEN", 8), ("CONFORMANCE_WIDE", 64)])?;
    program.copy(&fixture.queue, (0, 0), (1, 0), 4)?;
    assert_eq!(CONFORMANCE_SEEN.read(&fixture.queue)?, 1);
    program.locate(&fixture.queue, 0, 1)?;
    let address = CONFORMANCE_SEEN.read(&fixture.queue)?;
    assert_eq!(
        (address % 64, address),
        (0, fixture.queue.resolve_host_address(&CONFORMANCE_WIDE)?)
    );
    fixture.finish()
}

pub fn every_queue_waits_for_a_stalled_initialisation(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let value = fixture.registry.declare("VALUE", &40_u32)?;
    let (same_image, other_image) =
        (fixture.load(&[("VALUE", 4)])?, fixture.load(&[("VALUE", 4)])?);
    let queues = [fixture.create_queue()?, fixture.create_queue()?, fixture.create_queue()?];
    let (init, ends) = fixture.run_while_stalled(&fixture.queue, || {
        assert!(same_image.image.prepare(&fixture.queue)?.event().is_some());
        same_image.add(&queues[0], 0, 0, 1)?;
        other_image.add(&queues[1], 0, 0, 1)?;
        value.address(&queues[2])?;
        let ends = queues.iter().map(|queue| queue.record()).collect::<Result<Vec<_>>>()?;
        std::thread::sleep(std::time::Duration::from_millis(20));
        for end in &ends {
            assert!(!end.is_complete()?);
        }
        Ok((value.init_event(&queues[0])?.expect("the copy is pending"), ends))
    })?;
    assert_eq!(value.read(fixture.queue.after(&ends)?)?, 42);
    assert!(value.init_event(&fixture.queue)?.is_none());
    assert!(init.is_complete()?, "an event stays valid after the library has let go of it");
    fixture.finish()
}

pub fn only_completed_init_events_are_released(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let (first, second) =
        (fixture.registry.declare("FIRST", &1_u32)?, fixture.registry.declare("SECOND", &2_u32)?);
    let slow = fixture.create_queue()?;
    assert!(first.init_event(&fixture.queue)?.is_none());
    fixture.run_while_stalled(&slow, || {
        first.get_or_allocate(&fixture.queue)?;
        second.get_or_allocate(&slow)?;
        fixture.queue.synchronize()?;
        assert!(first.init_event(&fixture.queue)?.is_none());
        assert!(second.init_event(&fixture.queue)?.is_some());
        assert_eq!(fixture.context.report()?.events_in_use, 1);
        Ok(())
    })?;
    slow.synchronize()?;
    assert_eq!(fixture.context.report()?.events_in_use, 0);
    fixture.finish()
}

/// Declares and loads `count` globals of 64 bytes, each filled with its number plus one.
pub(super) fn many(fixture: &Fixture, count: u32) -> Result<(Vec<Global<[u32; 16]>>, Programmed)> {
    let names: Vec<_> = (0..count).map(|number| format!("G{number}")).collect();
    let declare =
        |(number, name): (u32, &String)| fixture.registry.declare(name, &[number + 1; 16]);
    let globals = (0..).zip(&names).map(declare).collect::<Result<_>>()?;
    Ok((
        globals,
        fixture.load_program(&Program::new(names.iter().map(|name| (name.as_str(), 64))))?,
    ))
}

pub fn a_thousand_globals_share_a_block_and_an_event(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let (globals, program) = many(&fixture, 1000)?;
    let before = fixture.audit.allocations();
    (0..1000).step_by(111).try_for_each(|number| program.add(&fixture.queue, number, 15, 5))?;
    let new: Vec<_> =
        fixture.audit.allocations().into_iter().filter(|block| !before.contains(block)).collect();
    assert!(new.len() <= 2 && new.iter().map(|block| block.1).sum::<usize>() <= 2 << 20, "{new:?}");
    for (number, global) in (0..).zip(&globals) {
        let value = global.read(&fixture.queue)?;
        assert_eq!(
            (value[0], value[15]),
            (number + 1, number + 1 + if number % 111 == 0 { 5 } else { 0 })
        );
    }

    fixture.context.remove_associated_resources()?;
    let queue = fixture.create_queue()?;
    fixture.run_while_stalled(&queue, || {
        fixture.queue.synchronize()?;
        let addresses: Vec<_> =
            globals.iter().map(|global| global as &dyn crate::AnyGlobal).collect();
        queue.exclusive(&addresses, || Ok::<_, crate::Error>(()))?;
        let event =
            |global: &Global<_>| global.init_event(&queue)?.expect("the copy is pending").raw();
        assert_eq!(event(&globals[0])?, event(&globals[999])?);
        Ok(())
    })?;
    fixture.finish()
}

pub fn warm_paths_ask_only_for_identity_and_capture_status(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let key = 0_u8;
    let value = fixture.registry.register(Declaration::new("VALUE", 4).host_address(&key))?;
    fixture.registry.declare("UNUSED", &1_u32)?;
    let (used, _never_launched) =
        (fixture.load(&[("VALUE", 4)])?, fixture.load(&[("VALUE", 4), ("UNUSED", 4)])?);
    used.add(&fixture.queue, 0, 0, 1)?;
    fixture.queue.synchronize()?;
    drop(used.image.prepare(&fixture.queue)?);

    let other = fixture.create_queue()?;
    fixture.audit.take_calls();
    for queue in [&fixture.queue, &other] {
        assert!(used.image.prepare(queue)?.event().is_none());
        assert_eq!(value.address(queue)?, queue.resolve("VALUE")?);
        assert_eq!(value.get_or_allocate(queue)?, queue.resolve_host_address(&key)?);
    }
    let mut calls = fixture.audit.take_calls();
    let has_graphs = fixture.context.state().driver.backend.graphs().is_some();
    assert_eq!(calls.remove(&Operation::IsCapturing), has_graphs.then_some(2));
    assert_eq!(calls, [(Operation::IsAlive, 10)].into());
    fixture.finish()
}

pub fn a_failed_first_use_can_be_retried(platform: &dyn Platform) -> Result<()> {
    for failing in 0.. {
        let fixture = Fixture::new(platform)?;
        let (value, zero) =
            (fixture.registry.declare("VALUE", &5_u32)?, fixture.registry.declare("ZERO", &0_u32)?);
        let program = fixture.load(&[("VALUE", 4), ("ZERO", 4)])?;
        let before = fixture.audit.allocations().len();
        fixture.faults.fail_nth(failing);
        let first = program.image.prepare(&fixture.queue).map(drop);
        let Some(failed) = fixture.faults.disarm() else {
            assert!(failing > 3);
            return first.and(fixture.finish());
        };
        // An event that cannot be destroyed is left for teardown, and fails no call.
        if failed != Operation::DestroyEvent {
            assert_eq!(first.expect_err("a call failed").device(), Some(0), "{failed:?}");
            assert!(fixture.context.report()?.instances.is_empty(), "{failed:?}");
        }
        program.add(&fixture.queue, 0, 0, 1)?;
        program.add(&fixture.queue, 1, 0, 1)?;
        assert_eq!(fixture.audit.allocations().len(), before + 1, "{failed:?}");
        assert_eq!((value.read(&fixture.queue)?, zero.read(&fixture.queue)?), (6, 1), "{failed:?}");
        fixture.finish()?;
    }
    Ok(())
}

pub fn values_outlast_handles(platform: &dyn Platform) -> Result<()> {
    let (native, registry) = (platform.native(1)?, Registry::new());
    registry.declare("COUNT", &0_u32)?;
    let program =
        Program { allow_undeclared: true, ..Program::new([("COUNT", 4), ("IMAGE_ONLY", 4)]) };
    let add_one = || -> Result<[u32; 2]> {
        let context = native.builder()?.registry(&registry).attach()?;
        let (queue, program) =
            (native.queue(&context, 0)?, Programmed::load(&*native, &context, &program)?);
        program.add(&queue, 0, 0, 1).and(program.add(&queue, 1, 0, 1))?;
        let read = |name| registry.find(name)?.cast::<u32>()?.read(&queue);
        Ok([read("COUNT")?, read("IMAGE_ONLY")?])
    };
    assert_eq!([add_one()?, add_one()?], [[1, 1], [2, 2]]);
    native.builder()?.registry(&registry).attach()?.teardown()?;
    assert_refused(registry.find("IMAGE_ONLY"), ErrorKind::NotFound);
    assert_eq!(add_one()?, [1, 1]);
    native.builder()?.registry(&registry).attach()?.teardown()
}

pub fn registries_isolate_equal_names(platform: &dyn Platform) -> Result<()> {
    let (fixture, other_registry) = (Fixture::new(platform)?, Registry::new());
    let other = fixture.native.builder()?.registry(&other_registry).attach()?;
    let other_queue = fixture.native.queue(&other, 0)?;
    let (ours, theirs) =
        (fixture.registry.declare("VALUE", &1_u32)?, other_registry.declare("VALUE", &2_u64)?);
    fixture.load(&[("VALUE", 4)])?.add(&fixture.queue, 0, 0, 10)?;
    assert_eq!((ours.read(&fixture.queue)?, theirs.read(&other_queue)?), (11, 2));
    assert_refused(theirs.read(&fixture.queue), ErrorKind::WrongContext);
    assert_refused(fixture.registry.unregister(&theirs), ErrorKind::WrongContext);
    assert_refused(theirs.remove_associated_resources(&fixture.context), ErrorKind::WrongContext);
    other.teardown()?;
    assert_eq!(ours.read(&fixture.queue)?, 11);
    fixture.finish()
}

pub fn removed_instances_restart_from_initial_value(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let (removed, kept) =
        (fixture.registry.declare("REMOVED", &1_u32)?, fixture.registry.declare("KEPT", &1_u32)?);
    let program = fixture.load(&[("REMOVED", 4), ("KEPT", 4)])?;
    let add_to_both =
        || program.add(&fixture.queue, 0, 0, 1).and(program.add(&fixture.queue, 1, 0, 1));
    let both =
        || Ok::<_, crate::Error>((removed.read(&fixture.queue)?, kept.read(&fixture.queue)?));
    add_to_both()?;
    assert_eq!(both()?, (2, 2));

    let prepared = program.image.prepare(&fixture.queue)?;
    assert_refused(fixture.context.remove_associated_resources(), ErrorKind::WouldDeadlock);
    drop(prepared);
    removed.remove_associated_resources(&fixture.context)?;
    // This takes the freed memory, so a stale slot would change it.
    let newcomer = fixture.registry.declare("NEWCOMER", &77_u32)?;
    newcomer.address(&fixture.queue)?;
    add_to_both()?;
    assert_eq!((both()?, newcomer.read(&fixture.queue)?), ((2, 3), 77));

    fixture.context.remove_associated_resources()?;
    assert!(fixture.context.report()?.instances.is_empty());
    add_to_both()?;
    assert_eq!(both()?, (2, 2));
    fixture.finish()
}
