//! The two halves of a global, image scope, and loading and unloading.

use super::{Fixture, assert_refused};
use crate::testing::{Platform, Program};
use crate::{Declaration, ErrorKind, HostAccess, Result};

fn allowing(globals: &[(&str, usize)]) -> Program {
    Program { allow_undeclared: true, ..Program::new(globals.iter().copied()) }
}

pub fn halves_meet_in_either_order(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let keys = [0_u8; 3];
    let declare = |name, key| {
        fixture.registry.register(
            Declaration::new(name, 4).initial(5_u32.to_ne_bytes()).host_address(key).shared(),
        )
    };
    declare("EARLY", &keys[0])?;
    let program = fixture.load(&[("EARLY", 4), ("LATE", 4)])?;
    let (late, twin) = (declare("LATE", &keys[1])?, declare("LATE", &keys[2])?);
    program.add(&fixture.queue, 0, 0, 1).and(program.add(&fixture.queue, 1, 0, 2))?;
    let by_address =
        |key| fixture.registry.find_by_address(key)?.cast::<u32>()?.read(&fixture.queue);
    assert_eq!((by_address(&keys[0])?, by_address(&keys[1])?, by_address(&keys[2])?), (6, 7, 7));

    fixture.registry.unregister(&late)?;
    assert_refused(fixture.registry.unregister(&late), ErrorKind::Unregistered);
    assert_refused(by_address(&keys[1]), ErrorKind::NotFound);
    assert_eq!(twin.cast::<u32>()?.read(&fixture.queue)?, 7);
    fixture.finish()
}

pub fn halves_that_disagree_are_refused(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let value = fixture.registry.declare("VALUE", &1_u32)?;
    let error = assert_refused(fixture.load(&[("OTHER", 8), ("VALUE", 8)]), ErrorKind::Mismatch);
    assert_eq!(error.global(), Some("VALUE"));
    assert_refused(fixture.registry.find("OTHER"), ErrorKind::NotFound);
    assert_eq!(fixture.context.report()?.modules, 0);

    let _program = fixture.load(&[("VALUE", 4), ("LATE", 8)])?;
    assert_refused(fixture.load(&[("LATE", 4)]), ErrorKind::Mismatch);
    assert_refused(fixture.registry.declare("LATE", &0_u32), ErrorKind::Mismatch);
    assert_refused(
        fixture.registry.register(Declaration::new("LATE", 8).image_scope()),
        ErrorKind::Mismatch,
    );
    assert_refused(fixture.registry.declare("VALUE", &1_u32), ErrorKind::Duplicate);
    assert_refused(
        fixture.registry.register(Declaration::new("VALUE", 4).shared()),
        ErrorKind::Duplicate,
    );
    let shared =
        |byte| fixture.registry.register(Declaration::new("SHARED", 1).initial([byte]).shared());
    shared(1)?;
    assert_refused(shared(2), ErrorKind::Mismatch);
    assert_refused(value.cast::<u64>(), ErrorKind::Mismatch);
    assert_eq!(value.read(&fixture.queue)?, 1);
    fixture.finish()
}

pub fn a_missing_host_half_is_an_error_unless_allowed(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    fixture.registry.declare("GAIN", &1_u32)?;
    let misspelt = fixture.load(&[("GIAN", 4)])?;
    assert_eq!(
        assert_refused(misspelt.add(&fixture.queue, 0, 0, 1), ErrorKind::Undeclared).global(),
        Some("GIAN")
    );
    assert_refused(fixture.queue.resolve("GIAN"), ErrorKind::Undeclared);
    let declared_late = fixture.registry.declare("GIAN", &8_u32)?;
    misspelt.add(&fixture.queue, 0, 0, 1)?;
    assert_eq!(declared_late.read(&fixture.queue)?, 9);

    let allowed = fixture.load_program(&allowing(&[("FREE", 4)]))?;
    allowed.add(&fixture.queue, 0, 0, 3)?;
    assert_refused(
        fixture.load(&[("FREE", 4)])?.add(&fixture.queue, 0, 0, 1),
        ErrorKind::Undeclared,
    );
    assert_refused(fixture.registry.declare("FREE", &1_u32), ErrorKind::Mismatch);
    assert_eq!(fixture.registry.declare("FREE", &0_u32)?.read(&fixture.queue)?, 3);
    fixture.finish()
}

pub fn module_variables_stay_apart(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    fixture.registry.declare("SLOT", &0_u32)?;
    let with_x = |x: u32| {
        fixture
            .load_program(&Program::new([("SLOT", 4)]).variable("x", bytemuck::bytes_of(&[x, 0])))
    };
    let (first, second) = (with_x(1)?, with_x(2)?);
    let (one, two) = (first.image.variable::<[u32; 2]>("x")?, second.image.variable::<[u32]>("x")?);
    assert_eq!((one.read(&fixture.queue)?, two.read_vec(&fixture.queue)?), ([1, 0], vec![2, 0]));

    fixture.queue.writes().write_at(&one, 1, &[10]).write_at(&two, 1, &[20]).submit()?;
    second.add(&fixture.queue, 1, 1, 5)?;
    let (mut left, mut right) = ([0; 2], [0; 2]);
    fixture.queue.reads().read(&one, &mut left).read(&two, &mut right).wait()?;
    assert_eq!((left, right), ([1, 10], [2, 25]));

    assert_refused(one.write_at(&fixture.queue, 2, &[0]), ErrorKind::OutOfBounds);
    assert_refused(one.get_or_allocate(&fixture.queue), ErrorKind::ImageScope);
    assert_refused(fixture.context.find("x"), ErrorKind::Ambiguous);
    assert_refused(first.image.variable::<u32>("x"), ErrorKind::Mismatch);
    assert_refused(first.image.variable::<[u8]>("y"), ErrorKind::NotFound);
    assert_refused(first.image.variable::<[u8]>("SLOT"), ErrorKind::NotFound);
    first.image.unload()?;
    assert_refused(one.read(&fixture.queue), ErrorKind::Unloaded);
    assert_eq!(fixture.context.find("x")?.cast::<[u32; 2]>()?.read(&fixture.queue)?, [2, 25]);
    fixture.finish()
}

pub fn a_variable_by_name_follows_a_reload(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let x = fixture
        .registry
        .register(Declaration::new("x", 4).image_scope().access(HostAccess::Read))?
        .cast::<u32>()?;
    assert_refused(x.read(&fixture.queue), ErrorKind::NotFound);
    for initial in [1_u32, 2] {
        let program =
            fixture.load_program(&Program::default().variable("x", initial.to_ne_bytes()))?;
        program.add(&fixture.queue, 0, 0, 10)?;
        assert_eq!(x.read(&fixture.queue)?, initial + 10);
        assert_refused(
            program.image.variable::<u32>("x")?.write(&fixture.queue, &0),
            ErrorKind::AccessDenied,
        );
    }
    let _wider = fixture.load_program(&Program::default().variable("x", [0; 8]))?;
    assert_refused(x.read(&fixture.queue), ErrorKind::Mismatch);
    fixture.finish()
}

pub fn unloading_keeps_what_is_still_declared(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    fixture.registry.declare("HOST", &0_u32)?;
    let first = fixture.load_program(&allowing(&[("HOST", 4), ("BOTH", 4), ("ALONE", 4)]))?;
    let _second = fixture.load_program(&allowing(&[("BOTH", 4)]))?;
    let alone = fixture.registry.find("ALONE")?;
    let stall = fixture.native.stall(&fixture.queue)?;
    (0..3).try_for_each(|symbol| first.add(&fixture.queue, symbol, 0, 9))?;
    Fixture::assert_waits_for(stall, || first.image.unload())?;

    let read = |name| fixture.context.find(name)?.cast::<u32>()?.read(&fixture.queue);
    assert_eq!((read("HOST")?, read("BOTH")?), (9, 9));
    assert_refused(read("ALONE"), ErrorKind::NotFound);
    assert_refused(alone.read_vec(&fixture.queue), ErrorKind::Unregistered);
    assert_refused(first.add(&fixture.queue, 0, 0, 1), ErrorKind::Unloaded);
    assert_refused(first.image.kernel("add"), ErrorKind::Unloaded);
    first.image.unload()?;
    assert_eq!(fixture.context.report()?.modules, 1);
    fixture.finish()
}

pub fn unregistering_waits_for_images_and_work(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let old = fixture.registry.declare("OLD", &[1_u32; 8])?;
    let program = fixture.load(&[("OLD", 32)])?;
    assert_refused(fixture.registry.unregister(&old), ErrorKind::InUse);
    drop(program);

    let busy = fixture.create_queue()?;
    let stall = fixture.native.stall(&busy)?;
    old.write(&busy, &[2; 8])?;
    Fixture::assert_waits_for(stall, || fixture.registry.unregister(&old))?;
    let new = fixture.registry.declare("OLD", &[3_u32; 8])?;
    new.address(&fixture.queue)?;
    busy.synchronize()?;
    assert_refused(old.remove_associated_resources(&fixture.context), ErrorKind::Unregistered);
    assert_eq!(new.read(&fixture.queue)?, [3; 8]);
    assert_eq!(
        assert_refused(old.read(&fixture.queue), ErrorKind::Unregistered).global(),
        Some("OLD")
    );
    fixture.finish()
}

pub fn reloading_holds_memory_flat(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let state = fixture.registry.declare("STATE", &0_u32)?;
    let mut settled = None;
    for cycle in 0..30 {
        let passing = fixture.registry.declare_zeroed::<u8>("PASSING", 3 << 20)?;
        let program = fixture.load_program(&allowing(&[
            ("STATE", 4),
            ("PASSING", 3 << 20),
            ("SCRATCH", 40_000),
        ]))?;
        program.add(&fixture.queue, 0, 0, 1)?;
        program.image.unload()?;
        fixture.registry.unregister(&passing)?;
        let report = fixture.context.report()?;
        let held = (report.blocks, report.block_bytes, report.modules, report.events_in_use);
        if cycle >= 2 {
            assert_eq!(held, *settled.get_or_insert(held));
            assert!(report.block_bytes < 3 << 20, "{report}");
        }
    }
    assert_eq!(state.read(&fixture.queue)?, 30);
    fixture.finish()
}

pub fn a_global_can_be_a_kernel_argument(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let words = fixture.registry.declare("WORDS", [1_u32; 5].as_slice())?;
    let (program, other) = (fixture.load(&[])?, fixture.create_queue()?);
    fixture.run_while_stalled(&fixture.queue, || {
        words.address(&fixture.queue).and_then(|_| program.fill(&other, &words, 6))
    })?;
    assert_eq!(words.read_vec(fixture.queue.after([&other.record()?])?)?, [6; 5]);
    fixture.finish()
}
