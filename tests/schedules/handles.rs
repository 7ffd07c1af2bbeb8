//! The handle cache, whose slots are swapped without a lock. Loom runs these too.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use device_global::ErrorKind::TornDown;
use device_global::{Context, HandleCache, HandleKind, Queue, Result};

use crate::checker::{beside, choose, explore, join, maybe_switch};
use crate::world::{World, unless};

/// Counts how often each handle has been destroyed.
#[derive(Clone, Default)]
struct Counted(Arc<Mutex<Vec<usize>>>);

impl HandleKind for Counted {
    /// The handle's number, and its queue.
    type Handle = (usize, Option<usize>);

    fn create(&self, _: &Context, _: usize) -> Result<Self::Handle> {
        maybe_switch();
        let mut destroyed = self.0.lock().unwrap();
        destroyed.push(0);
        Ok((destroyed.len() - 1, None))
    }

    fn set_queue(&self, handle: &mut Self::Handle, queue: &Queue) -> Result<()> {
        handle.1 = Some(queue.raw().0);
        Ok(())
    }

    fn destroy(&self, (number, _): Self::Handle) -> Result<()> {
        maybe_switch();
        self.0.lock().unwrap()[number] += 1;
        Ok(())
    }
}

struct Cache {
    handles: HandleCache<Counted>,
    kind: Counted,
    cap: usize,
    leased: AtomicUsize,
}

impl Cache {
    fn new(world: &World) -> Arc<Self> {
        let (kind, cap) = (Counted::default(), 1 + choose(2));
        let handles = world.context.handle_cache(kind.clone(), cap).unwrap();
        Arc::new(Self { handles, kind, cap, leased: AtomicUsize::new(0) })
    }

    /// A wait that is never woken is a deadlock to the checker.
    fn use_a_handle(&self, queue: &Queue) -> Result<()> {
        let lease = self.handles.lease_within(queue, Duration::MAX)?;
        assert!(self.leased.fetch_add(1, Relaxed) < self.cap);
        maybe_switch();
        assert_eq!((self.kind.0.lock().unwrap()[lease.0], lease.1), (0, Some(queue.raw().0)));
        self.leased.fetch_sub(1, Relaxed);
        Ok(())
    }

    fn assert_each_destroyed_once(&self) {
        let destroyed = self.kind.0.lock().unwrap();
        assert!(
            destroyed.len() <= self.cap && destroyed.iter().all(|&times| times == 1),
            "{destroyed:?}"
        );
    }
}

#[test]
fn a_returned_handle_wakes_whoever_waits_at_the_cap() {
    explore(|| {
        let world = World::new();
        let (cache, queues) = (Cache::new(&world), [(); 3].map(|()| Arc::new(world.queue())));
        let other = |queue| {
            let cache = cache.clone();
            beside(queue, move |queue| cache.use_a_handle(queue).unwrap())
        };
        let others: Vec<_> = queues[1..=cache.cap].iter().map(other).collect();
        cache.use_a_handle(&queues[0]).unwrap();
        others.into_iter().for_each(|other| other.join().unwrap());
        drop(queues);
        world.finish();
        cache.assert_each_destroyed_once();
    });
}

#[test]
fn a_lease_beside_teardown_has_its_handle_destroyed_once() {
    explore(|| {
        let world = World::new();
        let (cache, queue) = (Cache::new(&world), Arc::new(world.queue()));
        let users = cache.clone();
        let user = beside(&queue, move |queue| {
            for _ in 0..2 {
                unless(TornDown, users.use_a_handle(queue));
            }
        });
        world.context.teardown().unwrap();
        join([user]);
        cache.assert_each_destroyed_once();
        drop(queue);
        world.finish();
    });
}

#[cfg(device_global_shuttle)]
#[test]
fn threads_that_exit_beside_teardown_have_each_handle_destroyed_once() {
    struct UsedAtExit(Arc<Cache>, Queue);

    impl Drop for UsedAtExit {
        fn drop(&mut self) {
            unless(TornDown, self.0.use_a_handle(&self.1));
        }
    }

    shuttle::thread_local!(static AT_EXIT: std::cell::Cell<Option<UsedAtExit>> = None.into());

    explore(|| {
        let world = World::new();
        let cache = Cache::new(&world);
        let threads = world.two_queues().map(|queue| {
            let at_exit = UsedAtExit(cache.clone(), queue.clone());
            beside(&cache, move |cache| {
                AT_EXIT.with(|slot| slot.set(Some(at_exit)));
                unless(TornDown, cache.use_a_handle(&queue));
            })
        });
        world.context.teardown().unwrap();
        join(threads);
        cache.assert_each_destroyed_once();
        world.finish();
    });
}
