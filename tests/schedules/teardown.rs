//! Teardown against everything else.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use device_global::ErrorKind::{TornDown, Unloaded, WouldDeadlock};
use device_global::testing::{HostPlatform, Programmed};
use device_global::{Context, Queue, Result};

use crate::checker::{beside, choose, explore, join};
use crate::world::{World, read, unless};

/// One of the public calls. None changes `B`.
fn any_use(world: &World, program: &Programmed, queue: &Queue) -> Result<()> {
    let [a, b, c] = &world.globals;
    match choose(11) {
        0 => program.add(queue, 0, 0, 1)?,
        1 => drop(program.image.prepare(queue)?),
        // An event never fails because of teardown.
        2 => a.write(queue, &[1])?.wait().unwrap(),
        3 => assert_eq!(read(b, queue)?, 200),
        4 => assert_eq!(b.read_async(queue, 0, vec![0])?.wait()?, [200]),
        5 => drop(queue.exclusive(&[a, c], || a.copy_to(queue, c))?),
        6 => world.try_load(&["C"])?.add(queue, 0, 0, 1)?,
        7 => drop(c.write(&world.context.create_queue(0)?, &[1])?),
        8 => world.context.make_ready()?,
        9 => c.remove_associated_resources(&world.context)?,
        _ => assert_eq!(read(&program.image.variable("V")?, queue)?, 400),
    }
    Ok(())
}

#[test]
fn a_use_beside_teardown_works_or_is_refused() {
    explore(|| {
        let world = World::new();
        let (program, queues) = (world.load(&["A", "B"]), [(); 2].map(|()| world.queue()));
        if choose(2) == 0 {
            program.add(&queues[0], 0, 0, 1).unwrap();
        }
        let users = queues.map(|queue| {
            let program = program.clone();
            beside(&world, move |world| {
                unless(TornDown, any_use(world, &program, &queue));
            })
        });
        drop(program);
        world.tear_down_and_destroy();
        join(users);
        world.finish();
    });
}

#[test]
fn an_image_that_goes_beside_teardown_is_unloaded_by_one_of_them() {
    explore(|| {
        let world = World::new();
        let (program, queue) = (world.load(&["A"]), world.queue());
        program.add(&queue, 0, 0, 1).unwrap();
        let launched = queue.record().unwrap();
        let owner = beside(&world, move |_| match choose(3) {
            0 => drop(program),
            1 => drop(unless(TornDown, program.image.raw())),
            _ => assert!(
                unless(TornDown, program.image.unload()).is_none()
                    || launched.is_complete().unwrap()
            ),
        });
        world.tear_down_and_destroy();
        join([owner]);
        drop(queue);
        world.finish();
    });
}

#[test]
fn unregistering_leaves_a_destroyed_context_alone() {
    explore(|| {
        let ending = World::new();
        let staying = ending.sibling();
        for world in [&ending, &staying] {
            world.globals[0].write(&world.queue(), &[1]).unwrap();
        }
        let remover = beside(&staying, |world| {
            world.context.registry().unregister(&world.globals[0]).unwrap();
            assert_eq!(world.context.report().unwrap().instances, []);
        });
        ending.tear_down_and_destroy();
        join([remover]);
        staying.finish();
    });
}

#[test]
fn a_hook_can_call_back_while_other_threads_are_refused() {
    explore(|| {
        let world = World::new();
        let (program, [users, hooks]) = (world.load(&["A"]), world.two_queues());
        let seen = Arc::new(Mutex::new(Vec::new()));
        let hook = {
            let (world, program, seen) = (world.clone(), program.clone(), seen.clone());
            move |context: &Context| {
                assert_eq!(context.teardown().unwrap_err().kind(), WouldDeadlock);
                world.attach_again()?.make_ready()?;
                program.add(&hooks, 0, 0, 10)?;
                program.image.unload()?;
                assert_eq!(context.report()?.modules, 0);
                assert_eq!(program.add(&hooks, 0, 0, 10).unwrap_err().kind(), Unloaded);
                world.try_load(&["A"])?.add(&hooks, 0, 0, 20)?;
                let last = move |_: &Context| {
                    let value = read(&world.globals[0], &hooks)?;
                    seen.lock().unwrap().push(value);
                    Ok(())
                };
                context.on_teardown(last).map(drop)
            }
        };
        world.context.on_teardown(hook).unwrap();
        let runs = Arc::new(AtomicU32::new(0));
        let counter = runs.clone();
        let user = beside(&world, move |world| {
            let count = move |_: &Context| {
                counter.fetch_add(1, Relaxed);
                Ok(())
            };
            let hooked = unless(TornDown, world.context.on_teardown(count)).is_some();
            (hooked, unless(TornDown, program.add(&users, 0, 0, 1)).is_some())
        });
        let rival = beside(&world, |world| world.context.teardown().unwrap());
        world.context.teardown().unwrap();
        assert_eq!(seen.lock().unwrap().len(), 1);
        let ([(hooked, launched)], _) = (join([user]), join([rival]));
        assert_eq!(*seen.lock().unwrap(), [130 + u32::from(launched)]);
        assert_eq!(runs.load(Relaxed), u32::from(hooked));
        world.finish();
    });
}

#[test]
fn attaching_beside_teardown_gives_the_old_values_or_one_fresh_set() {
    explore(|| {
        let world = World::new();
        world.globals[0].write_blocking(&world.queue(), &[7]).unwrap();
        let attachers = [1, 2].map(|own| {
            beside(&world, move |world| {
                let context = world.attach_again().unwrap();
                let used = context.create_queue(0).and_then(|queue| {
                    assert!(matches!(read(&world.globals[0], &queue)?, 7 | 100));
                    world.globals[own].write_blocking(&queue, &[1])
                });
                unless(TornDown, used);
                context
            })
        });
        world.context.teardown().unwrap();
        let attached = join(attachers);
        assert!(world.context.registry().reports().unwrap().len() <= 1);
        let open = attached.each_ref().map(|context| unless(TornDown, context.create_queue(0)));
        let expected =
            [100, if open[0].is_some() { 1 } else { 200 }, if open[1].is_some() { 1 } else { 300 }];
        for queue in open.into_iter().flatten() {
            assert_eq!(
                world.globals.each_ref().map(|global| read(global, &queue).unwrap()),
                expected
            );
        }
        attached.iter().for_each(|context| context.teardown().unwrap());
        world.finish();
    });
}

#[test]
fn a_copy_between_contexts_survives_the_teardown_of_either() {
    explore(|| {
        let ending = World::new();
        let staying = ending.sibling();
        let queues = [ending.queue(), staying.queue()];
        let source = choose(2);
        ending.globals[0].write(&queues[source], &[7]).unwrap();
        let copier = beside(&staying, move |world| {
            let copied = world.globals[0].copy_between(&queues[source], &queues[1 - source]);
            unless(TornDown, copied).is_some()
        });
        ending.tear_down_and_destroy();
        let [copied] = join([copier]);
        let value = staying.settled(&staying.globals[0]);
        assert_eq!(value, if copied || source == 1 { 7 } else { 100 });
        staying.finish();
    });
}

#[test]
fn a_graph_keeps_what_it_captured_until_it_is_dropped() {
    explore(|| {
        let world = World::on_one_of(&[HostPlatform::Plain, HostPlatform::LikeCuda]);
        let (program, queue) = (world.load(&["A"]), world.queue());
        let (dropped, other) = (world.load(&["A"]), world.queue());
        let mut user = Some(move |_: &World| dropped.add(&other, 0, 0, 10).unwrap());
        let mut record = || {
            let user = beside(&world, user.take().unwrap());
            program.add(&queue, 0, 0, 1).unwrap();
            join([user]);
        };
        let graph = world.native.capture(&queue, &mut record).unwrap();
        let unloader = beside(&world, move |_| program.image.unload().unwrap());
        (0..3).for_each(|_| graph.replay(&queue).unwrap());
        join([unloader]);
        assert_eq!(world.settled(&world.globals[0]), 113);
        let owner = beside(&world, move |_| drop(graph));
        world.context.teardown().unwrap();
        join([owner]);
        world.finish();
    });
}
