//! Uses of globals against each other, and against the removal of what they use.

use device_global::ErrorKind::{InUse, Unloaded, Unregistered};
use device_global::testing::Programmed;
use device_global::{Global, Queue, Result};

use crate::checker::{beside, choose, explore, join};
use crate::world::{World, read, unless};

#[test]
fn racing_first_uses_make_one_instance() {
    explore(|| {
        let world = World::new();
        let first = world.load(&["A", "B"]);
        let second = if choose(2) == 0 { first.clone() } else { world.load(&["A", "C", "B"]) };
        let [left, right] = world.two_queues();
        let launch = |program: Programmed, queue: Queue, amount| {
            beside(&world, move |world| {
                program.add(&queue, 0, 0, amount).unwrap();
                world.globals[1].address(&queue).unwrap()
            })
        };
        let launchers = [launch(first, left, 1), launch(second, right, 10)];
        let queue = world.queue();
        if choose(4) == 0 {
            world.context.make_ready().unwrap();
        }
        assert_eq!(read(&world.globals[1], &queue).unwrap(), 200);
        assert_eq!(join(launchers), [world.globals[1].address(&queue).unwrap(); 2]);
        assert_eq!(world.settled(&world.globals[0]), 111);
        drop(queue);
        world.finish();
    });
}

#[test]
fn unload_waits_for_every_launch_that_it_does_not_refuse() {
    explore(|| {
        let world = World::new();
        let (program, queue) = (world.load(&["A"]), world.queue());
        let earlier = choose(2) as u32;
        (0..earlier).for_each(|_| program.add(&queue, 0, 0, 1).unwrap());
        let unload = |image: device_global::Image| {
            move |world: &World| {
                image.unload().unwrap();
                // The back end fails an unload under a queued kernel.
                assert_eq!(world.context.report().unwrap().modules, 0);
                0
            }
        };
        let [first, second] = [(); 2].map(|()| beside(&world, unload(program.image.clone())));
        let launcher = beside(&world, move |_| {
            unless(Unloaded, program.image.kernel("add"));
            unless(Unloaded, program.add(&queue, 0, 0, 1)).map_or(0, |()| 1)
        });
        let [launched, ..] = join([launcher, first, second]);
        assert_eq!(world.settled(&world.globals[0]), 100 + earlier + launched);
        world.finish();
    });
}

#[test]
fn a_copy_of_a_variable_never_meets_an_unloaded_module() {
    explore(|| {
        let world = World::new();
        let (image, queue) = (world.load(&[]).image, world.queue());
        let variable = image.variable::<[u32]>("V").unwrap();
        let copier = beside(&world, move |_| {
            let copy =
                || read(&variable, &queue).and_then(|old| variable.write(&queue, &[old + 1]));
            if unless(Unloaded, copy()).is_some() {
                assert!(matches!(unless(Unloaded, read(&variable, &queue)), None | Some(401)));
            }
        });
        image.unload().unwrap();
        // It gets the old module's address.
        let next = world.load(&[]).image.variable("V").unwrap();
        join([copier]);
        assert_eq!(world.settled(&next), 400);
        world.finish();
    });
}

#[test]
fn an_unregistered_global_leaves_nothing_to_its_successor() {
    explore(|| {
        let world = World::new();
        let (queue, registry) = (world.queue(), world.context.registry());
        if choose(2) == 0 {
            world.globals[0].address(&queue).unwrap();
        }
        let writer = beside(&world, move |world| {
            unless(Unregistered, world.globals[0].write(&queue, &[7]));
            assert!(matches!(
                unless(Unregistered, read(&world.globals[0], &queue)),
                None | Some(7)
            ));
        });
        let loader = beside(&world, |world| {
            // Once the host's half is gone, the image's makes another global of that name.
            let program = world.load(&["A"]);
            unless(device_global::ErrorKind::Undeclared, program.add(&world.queue(), 0, 0, 0));
            program.image.unload().unwrap();
        });
        let is_gone = unless(InUse, registry.unregister(&world.globals[0])).is_some();
        let successor = registry.declare("D", &[500_u32][..]).unwrap();
        successor.address(&world.queue()).unwrap();
        join([writer, loader]);
        assert_eq!(world.settled(&successor), 500);
        assert_eq!(world.context.report().unwrap().instances.len(), if is_gone { 1 } else { 2 });
        world.finish();
    });
}

#[test]
fn a_global_that_is_refused_as_unregistered_stays_refused() {
    explore(|| {
        let world = World::new();
        let (queue, other) = (world.queue(), world.queue());
        world.globals[0].address(&queue).unwrap();
        other.after([&queue.record().unwrap()]).unwrap().synchronize().unwrap();
        let user = beside(&world, move |world| {
            let works =
                [(); 2].map(|()| unless(Unregistered, world.globals[0].address(&queue)).is_some());
            assert_ne!(works, [false, true]);
        });
        // This sees the initialisation complete, so that later uses take the fast path.
        world.globals[0].address(&other).unwrap();
        world.context.registry().unregister(&world.globals[0]).unwrap();
        join([user]);
        drop(other);
        world.finish();
    });
}

#[test]
fn a_launch_beside_a_removal_meets_the_old_instance_or_a_fresh_one() {
    explore(|| {
        let world = World::new();
        let (program, [earlier, later]) = (world.load(&["A", "B"]), world.two_queues());
        program.add(&earlier, 0, 0, 1).unwrap();
        if choose(2) == 0 {
            earlier.synchronize().unwrap();
        }
        let launcher = beside(&world, move |world| {
            program.add(&later, 0, 0, 10).unwrap();
            assert_eq!(read(&world.globals[1], &later).unwrap(), 200);
        });
        match choose(2) {
            0 => world.context.remove_associated_resources().unwrap(),
            _ => world.globals[0].remove_associated_resources(&world.context).unwrap(),
        }
        // It gets the old instance's memory.
        world.globals[2].address(&earlier).unwrap();
        join([launcher]);
        assert!(matches!(world.settled(&world.globals[0]), 100 | 110));
        assert_eq!(world.settled(&world.globals[2]), 300);
        drop(earlier);
        world.finish();
    });
}

#[test]
fn a_failed_call_spoils_no_racing_launch() {
    explore(|| {
        let world = World::new();
        let (program, queues) = (world.load(&["A", "B"]), [(); 2].map(|()| world.queue()));
        let removes = choose(2) == 0;
        if removes {
            world.context.make_ready().unwrap();
        }
        world.faults.fail_nth(choose(40));
        let launchers = queues.map(|queue| {
            let program = program.clone();
            beside(&world, move |world| {
                let launch = || program.add(&queue, 0, 0, 1);
                launch().or_else(|_| launch()).unwrap();
                // It gets any memory that a failure has given back.
                let read = || read(&world.globals[2], &queue);
                assert_eq!(read().or_else(|_| read()).unwrap(), 300);
            })
        });
        if removes {
            let remove = || world.globals[0].remove_associated_resources(&world.context);
            remove().or_else(|_| remove()).unwrap();
        }
        join(launchers);
        world.faults.disarm();
        let values = world.globals.each_ref().map(|global| world.settled(global));
        assert!(
            values == [102, 200, 300] || (removes && matches!(values, [100 | 101, 200, 300])),
            "{values:?}"
        );
        world.finish();
    });
}

/// Sets the globals to `value`, has kernels add 1 to each, and reads them back, as one step.
fn set_add_and_read(
    world: &World,
    program: &Programmed,
    queue: &Queue,
    which: &[usize],
    value: u32,
) {
    let globals: Vec<&Global<[u32]>> = which.iter().map(|&index| &world.globals[index]).collect();
    let held: Vec<_> = globals.iter().map(|&global| global as _).collect();
    let reads: Result<Vec<_>> = queue.exclusive(&held, || {
        globals.iter().try_for_each(|global| global.write(queue, &[value]).map(drop))?;
        which.iter().try_for_each(|&symbol| program.add(queue, symbol, 0, 1))?;
        globals.iter().map(|global| global.read_async(queue, 0, vec![0])).collect()
    });
    for read in reads.unwrap() {
        assert_eq!(read.wait().unwrap(), [value + 1]);
    }
}

#[test]
fn overlapping_exclusive_uses_are_atomic() {
    explore(|| {
        let world = World::new();
        let (program, [left, right]) = (world.load(&["A", "B", "C"]), world.two_queues());
        let sections = [(left, [0, 1], 10), (right, [1, 2], 20), (world.queue(), [2, 0], 30)];
        join(sections.map(|(queue, which, value)| {
            let program = program.clone();
            beside(&world, move |world| set_add_and_read(world, &program, &queue, &which, value))
        }));
        // Each global has its later section's value, and "later" has no cycle.
        let last = world.globals.each_ref().map(|global| world.settled(global));
        assert!(matches!(last, [11 | 31, 11 | 21, 21 | 31]), "{last:?}");
        assert!(last != [11, 21, 31] && last != [31, 11, 21], "{last:?}");
        world.finish();
    });
}

#[test]
fn plain_copies_stay_outside_the_first_exclusive_use() {
    explore(|| {
        let world = World::new();
        let (program, [left, right]) = (world.load(&["A", "B"]), world.two_queues());
        if choose(2) == 0 {
            world.context.make_ready().unwrap();
        }
        let own = world.queue();
        // The writer's queue is dropped with its work in flight.
        let writer = beside(&world, move |world| {
            let [a, b, _] = &world.globals;
            own.writes().write(b, &[7]).write(a, &[7]).submit().unwrap();
        });
        let reader = beside(&world, move |world| {
            let ([a, b, _], mut seen) = (&world.globals, [[0]; 2]);
            let [first, second] = &mut seen;
            left.reads().read(a, first).read(b, second).wait().unwrap();
            assert!(matches!(seen, [[100 | 7 | 11], [200 | 7 | 21]]), "{seen:?}");
        });
        set_add_and_read(&world, &program, &right, &[0], 10);
        set_add_and_read(&world, &program, &right, &[1], 20);
        join([writer, reader]);
        drop(right);
        world.finish();
    });
}

#[test]
fn threads_inside_two_contexts_can_drop_each_others_images() {
    explore(|| {
        let worlds = [World::new(), World::new()];
        let threads = [0, 1].map(|own| {
            let (foreign, program) = (worlds[1 - own].load(&["A"]), worlds[own].load(&["A"]));
            beside(&worlds[own], move |world| {
                let queue = world.queue();
                let _prepared = program.image.prepare(&queue).unwrap();
                drop(foreign);
            })
        });
        join(threads);
        worlds.iter().for_each(|world| world.finish());
    });
}
