//! What the scenarios need from shuttle or loom.

use std::sync::{Arc, Mutex};

pub use self::chosen::{choose, maybe_switch, thread};

static FAILURE: Mutex<Option<String>> = Mutex::new(None);

/// Fails the schedule at its end, from a place where the library would catch a panic.
pub fn fail(why: String) {
    FAILURE.lock().unwrap().get_or_insert(why);
}

fn play(scenario: fn()) {
    scenario();
    assert_eq!(FAILURE.lock().unwrap().take(), None);
}

/// Runs a scenario under many schedules, and prints their number.
pub fn explore(scenario: fn()) {
    // The library lists attached contexts for the whole process.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock().expect("a scenario that failed has left a context attached");
    println!("{} schedules", chosen::run(scenario));
}

/// Starts a thread.
pub fn beside<T: Send + Sync + 'static, R: Send + 'static>(
    shared: &Arc<T>,
    work: impl FnOnce(&T) -> R + Send + 'static,
) -> thread::JoinHandle<R> {
    let shared = shared.clone();
    thread::spawn(move || work(&shared))
}

pub fn join<R, const N: usize>(threads: [thread::JoinHandle<R>; N]) -> [R; N] {
    threads.map(|thread| thread.join().unwrap())
}

#[cfg(device_global_shuttle)]
mod chosen {
    use shuttle::rand::{Rng, thread_rng};
    use shuttle::scheduler::{PctScheduler, RandomScheduler};
    pub use shuttle::thread;
    use shuttle::{Config, Runner};

    /// A random walk interleaves finely. Priorities let one thread run far ahead of another.
    pub fn run(scenario: fn()) -> usize {
        let schedules = std::env::var("SCHEDULES").map_or(2000, |count| count.parse().unwrap());
        let (scenario, mut config) = (move || super::play(scenario), Config::new());
        config.silence_warnings = true;
        let by_priority = |changes: usize| {
            Runner::new(PctScheduler::new(changes + 1, schedules / 4), config.clone()).run(scenario)
        };
        let done: usize = (1..=3).map(by_priority).sum();
        done + Runner::new(RandomScheduler::new(schedules - done), config).run(scenario)
    }

    /// A number below `count`, as part of the schedule.
    pub fn choose(count: usize) -> usize {
        thread_rng().gen_range(0..count)
    }

    pub fn maybe_switch() {
        thread::sleep(std::time::Duration::ZERO);
    }
}

#[cfg(device_global_loom)]
mod chosen {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    pub use loom::thread;

    pub fn run(scenario: fn()) -> usize {
        static SCHEDULES: AtomicUsize = AtomicUsize::new(0);
        let mut model = loom::model::Builder::new();
        model.preemption_bound.get_or_insert(4);
        model.max_branches = 10_000;
        let scenario = move || super::play(scenario);
        model.check(move || {
            SCHEDULES.fetch_add(1, Relaxed);
            // The first thread's stack is too small for the library.
            thread::Builder::new().stack_size(1 << 16).spawn(scenario).unwrap().join().unwrap();
        });
        SCHEDULES.swap(0, Relaxed)
    }

    /// Loom tries every schedule of one variant.
    pub fn choose(_count: usize) -> usize {
        0
    }

    pub fn maybe_switch() {}
}
