//! A constant is one value, although each module has a replica.

use super::{Fixture, assert_error, assert_refused, run_on_threads};
use crate::testing::{Operation, Platform, Program, Programmed};
use crate::{Declaration, ErrorKind, Global, Queue, Result};

type Taps = [u32; 4];

/// A constant, and a global to which kernels copy their replica.
struct Globals {
    taps: Global<Taps>,
    output: Global<Taps>,
}

fn declare_globals(fixture: &Fixture) -> Result<Globals> {
    let taps = Declaration::new("TAPS", 16).initial(bytemuck::bytes_of(&[1_u32, 2, 3, 4]));
    let taps = fixture.registry.register(taps.constant())?.cast()?;
    Ok(Globals { taps, output: fixture.registry.declare("OUTPUT", &[0; 4])? })
}

fn load_module(fixture: &Fixture) -> Result<Programmed> {
    fixture.load_program(&Program::new([("OUTPUT", 16)]).constant("TAPS", 16))
}

impl Globals {
    #[track_caller]
    fn assert_value(&self, queue: &Queue, modules: &[&Programmed], expected: Taps) -> Result<()> {
        for module in modules {
            module.copy(queue, (0, 0), (1, 0), 16)?;
            assert_eq!(self.output.read(queue)?, expected);
        }
        assert_eq!(self.taps.read(queue)?, expected);
        Ok(())
    }
}

pub fn constant_write_reaches_every_module_and_later_ones(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let (queue, globals, first) =
        (&fixture.queue, declare_globals(&fixture)?, load_module(&fixture)?);
    globals.assert_value(queue, &[&first], [1, 2, 3, 4])?;
    assert_eq!(fixture.count_calls(Operation::Copy, || globals.taps.write(queue, &[5; 4]))?, 1);
    let (second, third) = (load_module(&fixture)?, load_module(&fixture)?);
    globals.assert_value(queue, &[&first, &second, &third], [5; 4])?;
    globals.taps.write_at(queue, 1, &[6, 7])?;
    globals.assert_value(queue, &[&first, &second, &third], [5, 6, 7, 5])?;
    fixture.context.remove_associated_resources()?;
    globals.assert_value(queue, &[&first, &second, &third], [1, 2, 3, 4])?;
    fixture.finish()
}

pub fn every_copy_call_updates_all_replicas(platform: &dyn Platform) -> Result<()> {
    let (fixture, other) = (Fixture::new(platform)?, platform.native(1)?);
    let (queue, globals) = (&fixture.queue, declare_globals(&fixture)?);
    let (Globals { taps, output }, modules) =
        (&globals, [&load_module(&fixture)?, &load_module(&fixture)?]);
    queue.writes().write(taps, &[9; 4]).write(output, &[8; 4]).write_at(taps, 3, &[7]).submit()?;
    assert_eq!(output.read(queue)?, [8; 4]);
    globals.assert_value(queue, &modules, [9, 9, 9, 7])?;
    taps.copy_range_to(queue, 1..4, taps, 0)?;
    globals.assert_value(queue, &modules, [9, 9, 7, 7])?;
    output.write(queue, &[10; 4])?;
    output.copy_to(queue, taps)?;
    globals.assert_value(queue, &modules, [10; 4])?;
    output.write(queue, &[11; 4])?;
    // SAFETY: the address is another global's, of the same size.
    unsafe { taps.copy_from_address(queue, 0, output.address(queue)?, 16) }?;
    globals.assert_value(queue, &modules, [11; 4])?;
    queue.exclusive(&[taps], || taps.write_blocking(queue, &[12; 4]))?;
    globals.assert_value(queue, &modules, [12; 4])?;
    assert_eq!(taps.read_async(queue, 2, vec![0; 2])?.wait()?, [12; 2]);

    let context = other.builder()?.registry(&fixture.registry).attach()?;
    taps.copy_between(&other.queue(&context, 0)?, queue)?;
    globals.assert_value(queue, &modules, [1, 2, 3, 4])?;
    context.teardown()?;
    fixture.finish()
}

pub fn constant_value_outlives_its_modules(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let (queue, globals) = (&fixture.queue, declare_globals(&fixture)?);
    for round in 0..4 {
        let module = load_module(&fixture)?;
        assert_eq!(fixture.context.report()?.modules, 1);
        globals.assert_value(
            queue,
            &[&module],
            if round == 0 { [1, 2, 3, 4] } else { [round; 4] },
        )?;
        globals.taps.write(queue, &[round + 1; 4])?;
        if round % 2 == 1 {
            module.image.unload()?;
            assert_eq!(fixture.context.report()?.modules, 0);
        }
        drop(module);
        globals.assert_value(queue, &[], [round + 1; 4])?;
    }
    fixture.finish()
}

pub fn constant_has_no_address_and_one_kind(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let (queue, globals, module) =
        (&fixture.queue, declare_globals(&fixture)?, load_module(&fixture)?);
    globals.assert_value(queue, &[&module], [1, 2, 3, 4])?;
    let words = ["TAPS", "no address", "replica"];
    assert_error(globals.taps.address(queue), ErrorKind::InvalidArgument, &words);
    assert_error(queue.resolve("TAPS"), ErrorKind::InvalidArgument, &words);
    assert_error(module.fill(queue, &globals.taps.cast()?, 0), ErrorKind::InvalidArgument, &words);
    assert_refused(module.image.variable::<Taps>("TAPS"), ErrorKind::NotFound);
    assert_error(fixture.load(&[("TAPS", 16)]), ErrorKind::Mismatch, &["a constant of 16 bytes"]);
    let too_large = Declaration::new("LARGE", (1 << 16) + 1).constant();
    assert_refused(fixture.registry.register(too_large), ErrorKind::LimitExceeded);
    fixture.finish()
}

pub fn unordered_constant_writes_leave_replicas_equal(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let (globals, first) = (declare_globals(&fixture)?, load_module(&fixture)?);
    let modules = run_on_threads(4, |index| {
        let queue = fixture.create_queue()?;
        (0..20).try_for_each(|_| globals.taps.write(&queue, &[index as u32; 4]).map(drop))?;
        let module = load_module(&fixture)?;
        globals.taps.write_blocking(&queue, &[index as u32 + 10; 4]).map(|()| module)
    })?;
    let (value, modules) = (globals.taps.read(&fixture.queue)?, modules.iter().chain([&first]));
    assert!(value[0] >= 10);
    globals.assert_value(&fixture.queue, &modules.collect::<Vec<_>>(), value)?;
    fixture.finish()
}

pub fn graph_writes_every_replica_and_refuses_later_loads(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let (queue, globals) = (&fixture.queue, declare_globals(&fixture)?);
    let (first, second) = (load_module(&fixture)?, load_module(&fixture)?);
    let launch = match fixture.capture(|| first.copy(queue, (0, 0), (1, 0), 16)) {
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            return globals.assert_value(queue, &[&first], [1, 2, 3, 4]).and(fixture.finish());
        }
        graph => graph?,
    };
    drop(first);
    let write = fixture.capture(|| globals.taps.write(queue, &[6; 4]).map(drop))?;
    assert_error(load_module(&fixture), ErrorKind::InUse, &["TAPS", "graph"]);
    globals.assert_value(queue, &[&second], [1, 2, 3, 4])?;
    write.replay(queue)?;
    launch.replay(queue)?;
    assert_eq!(globals.output.read(queue)?, [6; 4]);
    drop(write);
    globals.assert_value(queue, &[&second, &load_module(&fixture)?], [6; 4])?;
    globals.taps.write(queue, &[7; 4])?;
    launch.replay(queue)?;
    assert_eq!(globals.output.read(queue)?, [7; 4]);
    drop(launch);
    fixture.finish()
}
