//! Loom on the lock-free protocols, each alone, under the weak memory model.

use std::rc::Rc;

use loom::cell::UnsafeCell;
use loom::thread::{JoinHandle, spawn};

use crate::instance::{HazardTracker, InstanceTable};
use crate::registry::GlobalRecord;
use crate::sync::Ordering::{Relaxed, SeqCst};
use crate::sync::{AtomicBool, CallTracker, Mutex};

/// Runs every schedule with up to this many preemptions, or as `LOOM_MAX_PREEMPTIONS` says.
fn explore(preemptions: usize, scenario: fn()) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    let schedules = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let counter = schedules.clone();
    model.check(move || {
        counter.fetch_add(1, Relaxed);
        scenario();
    });
    println!("{} schedules", schedules.load(Relaxed));
}

/// Loom runs its threads on one system thread. An `Rc` also orders nothing that would hide a race.
fn spawn_with<T: 'static, R: 'static>(shared: &Rc<T>, work: fn(&T) -> R) -> JoinHandle<R> {
    let shared = shared.clone();
    spawn(move || work(&shared))
}

/// Loom fails a use that does not happen before the release.
#[derive(Default)]
struct Guarded {
    tracker: CallTracker,
    hidden: AtomicBool,
    resource: UnsafeCell<()>,
}

impl Guarded {
    fn call(&self) {
        if let Ok(_call) = self.tracker.enter()
            && !self.hidden.load(SeqCst)
        {
            self.resource.with(|_| ());
        }
    }

    fn release(&self) {
        self.tracker.drain();
        self.resource.with_mut(|_| ());
    }

    fn hide_and_release(&self) {
        self.hidden.store(true, SeqCst);
        self.release();
    }
}

#[test]
fn closed_and_drained_tracker_has_no_calls() {
    explore(3, || {
        let guarded = Rc::new(Guarded::default());
        let callers = [(); 2].map(|()| spawn_with(&guarded, Guarded::call));
        guarded.tracker.close();
        guarded.release();
        callers.into_iter().for_each(|caller| caller.join().unwrap());
    });
}

#[test]
fn drain_waits_for_calls_that_found_hidden_resource() {
    explore(4, || {
        let guarded = Rc::new(Guarded::default());
        let caller = spawn_with(&guarded, |guarded| (0..2).for_each(|_| guarded.call()));
        guarded.hide_and_release();
        caller.join().unwrap();
    });
}

#[test]
fn concurrent_drain_misses_no_call() {
    explore(3, || {
        let guarded = Rc::new(Guarded::default());
        let others =
            [spawn_with(&guarded, Guarded::call), spawn_with(&guarded, |it| it.tracker.drain())];
        guarded.hide_and_release();
        others.into_iter().for_each(|other| other.join().unwrap());
    });
}

/// Two globals that have the same index in a table, one after the other.
struct SharedTable {
    table: InstanceTable,
    first: GlobalRecord,
    second: GlobalRecord,
    guarded: Guarded,
}

impl SharedTable {
    fn with_first_at(address: u64, block: u32) -> Rc<Self> {
        let [first, second] =
            ["first", "second"].map(|name| GlobalRecord::unbound_variable(name, 4));
        let table = InstanceTable::default();
        table.insert(&first, address, block, None);
        Rc::new(Self { table, first, second, guarded: Guarded::default() })
    }

    fn find(&self, record: &GlobalRecord) -> Option<(u64, u32)> {
        self.table.find_ready(record).map(|instance| (instance.address, instance.block))
    }

    fn clear(&self) {
        self.table.remove(&self.first).unwrap();
    }
}

#[test]
fn lookup_rejects_reused_table_index() {
    explore(6, || {
        let shared = SharedTable::with_first_at(100, 1);
        let reader = spawn_with(&shared, |it| (it.find(&it.first), it.find(&it.second)));
        shared.clear();
        shared.table.insert(&shared.second, 200, 2, None);
        let found = reader.join().unwrap();
        assert!(matches!(found, (None | Some((100, 1)), None | Some((200, 2)))), "{found:?}");
    });
}

#[test]
fn recreated_instance_is_seen_whole_and_only_when_ready() {
    explore(6, || {
        let shared = SharedTable::with_first_at(100, 1);
        let reader = spawn_with(&shared, |it| match it.find(&it.first) {
            None | Some((100, 1)) => {}
            Some((200, 2)) => it.guarded.resource.with(|_| ()),
            torn => panic!("{torn:?} is half of each instance"),
        });
        shared.clear();
        shared.table.insert(&shared.first, 200, 2, Some(7));
        shared.guarded.resource.with_mut(|_| ());
        shared.table.mark_ready(0, 7);
        reader.join().unwrap();
    });
}

#[test]
fn drain_waits_for_calls_that_found_removed_instance() {
    explore(4, || {
        let shared = SharedTable::with_first_at(100, 1);
        let caller = spawn_with(&shared, |it| {
            let _call = it.guarded.tracker.enter().unwrap();
            it.find(&it.first).inspect(|_| it.guarded.resource.with(|_| ()));
        });
        shared.clear();
        shared.guarded.release();
        caller.join().unwrap();
    });
}

struct Log {
    bit: u64,
    lock: Mutex<()>,
}

struct Copied {
    hazards: HazardTracker,
    /// Each queue's log, and the copies on it that were not tracked.
    queues: [(Log, UnsafeCell<usize>); 2],
}

impl Copied {
    fn copy(&self, queue: usize) {
        let (log, copies) = &self.queues[queue];
        let _lock = log.lock.lock();
        if !self.hazards.note_copy(log.bit) {
            // SAFETY: the log is locked, which loom checks.
            copies.with_mut(|copies| unsafe { *copies += 1 });
        }
    }

    fn copies_on(&self, queues: u64) -> usize {
        let named = self.queues.iter().filter(|(log, _)| log.bit & queues != 0);
        let count = |(log, copies): &(Log, UnsafeCell<usize>)| {
            let _lock = log.lock.lock();
            // SAFETY: the log is locked, which loom checks.
            copies.with(|copies| unsafe { *copies })
        };
        named.map(count).sum()
    }
}

#[test]
fn first_exclusive_use_finds_every_untracked_copy() {
    explore(4, || {
        let queue = |bit| (Log { bit, lock: Mutex::default() }, UnsafeCell::new(0));
        let copied =
            Rc::new(Copied { hazards: HazardTracker::default(), queues: [1, 2].map(queue) });
        let copiers = [
            spawn_with(&copied, |it| (0..2).for_each(|_| it.copy(0))),
            spawn_with(&copied, |it| it.copy(1)),
        ];
        let found = copied.copies_on(copied.hazards.start_tracking());
        copiers.into_iter().for_each(|copier| copier.join().unwrap());
        assert_eq!(found, copied.copies_on(u64::MAX));
    });
}
