//! The handle cache.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Fixture, assert_refused, run_on_threads};
use crate::backend::RawQueue;
use crate::testing::Platform;
use crate::{Context, ErrorKind, HandleKind, Queue, Result};

#[derive(Default)]
struct Log {
    created: usize,
    bound: usize,
    destroyed: Vec<usize>,
}

/// Handles that are their number and their queue.
#[derive(Clone, Default)]
struct Counted(Arc<Mutex<Log>>);

impl HandleKind for Counted {
    type Handle = (usize, Option<RawQueue>);

    fn create(&self, _: &Context, _: usize) -> Result<Self::Handle> {
        let mut log = self.0.lock();
        log.created += 1;
        Ok((log.created - 1, None))
    }

    fn set_queue(&self, handle: &mut Self::Handle, queue: &Queue) -> Result<()> {
        self.0.lock().bound += 1;
        handle.1 = Some(queue.raw());
        Ok(())
    }

    fn destroy(&self, handle: Self::Handle) -> Result<()> {
        self.0.lock().destroyed.push(handle.0);
        Ok(())
    }
}

pub fn short_threads_share_one_handle(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let kind = Counted::default();
    for _ in 0..200 {
        let used = run_on_threads(1, |_| {
            fixture
                .context
                .handle_cache(kind.clone(), 8)?
                .lease(&fixture.queue)?
                .run(|handle| *handle)
        })?;
        assert_eq!(used, [(0, Some(fixture.queue.raw()))]);
    }
    assert_eq!(fixture.context.report()?.handles_created, 1);
    fixture.finish()?;
    assert_eq!(kind.0.lock().destroyed, [0]);
    Ok(())
}

pub fn a_handle_is_rebound_only_for_another_queue(platform: &dyn Platform) -> Result<()> {
    let (fixture, stranger) = (Fixture::new(platform)?, Fixture::new(platform)?);
    let (kind, other) = (Counted::default(), fixture.create_queue()?);
    let cache = fixture.context.handle_cache(kind.clone(), 8)?;
    for queue in [&fixture.queue, &fixture.queue, &other, &other, &fixture.queue] {
        assert_eq!(*cache.lease(queue)?, (0, Some(queue.raw())));
    }
    assert_eq!(kind.0.lock().bound, 3);

    let (first, second) = (cache.lease(&fixture.queue)?, cache.lease(&other)?);
    std::thread::scope(|scope| scope.spawn(move || drop(first)).join()).expect("a lease may move");
    drop(second);
    assert_eq!(cache.lease(&other)?.0, 1, "a thread gets its last handle back");
    assert_refused(cache.lease(&stranger.queue), ErrorKind::WrongContext);
    fixture.finish().and(stranger.finish())
}

pub fn the_cap_is_an_error_or_a_bounded_wait(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let kind = Counted::default();
    let cache = fixture.context.handle_cache(kind.clone(), 2)?;
    let held = [cache.lease(&fixture.queue)?, cache.lease(&fixture.queue)?];
    assert_refused(cache.lease(&fixture.queue), ErrorKind::Exhausted);
    assert_refused(
        cache.lease_within(&fixture.queue, Duration::from_millis(5)),
        ErrorKind::Exhausted,
    );
    drop(held);
    run_on_threads(8, |_| {
        let use_one = |_| {
            cache.lease_within(&fixture.queue, Duration::MAX)?.run(|_| std::thread::yield_now())
        };
        (0..200).try_for_each(use_one)
    })?;
    assert_eq!(kind.0.lock().created, 2);
    fixture.finish()
}

pub fn each_handle_is_destroyed_once(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let kind = Counted::default();
    let cache = fixture.context.handle_cache(kind.clone(), 64)?;
    let mut outliving = cache.lease(&fixture.queue)?;
    run_on_threads(9, |thread| {
        if thread == 0 {
            std::thread::sleep(Duration::from_millis(2));
            return fixture.context.teardown();
        }
        loop {
            if let Err(error) = cache
                .lease(&fixture.queue)
                .and_then(|mut lease| lease.run(|_| std::thread::yield_now()))
            {
                assert_refused::<()>(Err(error), ErrorKind::TornDown);
                return Ok(());
            }
        }
    })?;
    assert!(!kind.0.lock().destroyed.contains(&0));
    assert_refused(outliving.run(|_| ()), ErrorKind::TornDown);
    drop(outliving);
    let mut log = kind.0.lock();
    log.destroyed.sort_unstable();
    assert_eq!(log.destroyed, (0..log.created).collect::<Vec<_>>());
    fixture.finish()
}
