//! One case of the sweep: its globals, and both sides of each operation.

use std::sync::Mutex;

use device_global::capi::handles::dg_queue;
use device_global::{Context, Registry};

use crate::interfaces::{Interface, Named};
use crate::plain::Driver;
use crate::support::{AnyResult, Dice, Times, in_turns, on_threads, time};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Write,
    WriteBlocking,
    Read,
    ReadAsync,
    Copy,
    WriteBatch,
    ReadBatch,
    Exclusive,
    FirstUse,
    Removal,
    FirstLaunch,
    Resolve,
    Await,
    Reset,
    Snapshot,
}
use Operation::*;

pub const OPERATIONS: [Operation; 15] = [
    Write,
    WriteBlocking,
    Read,
    ReadAsync,
    Copy,
    WriteBatch,
    ReadBatch,
    Exclusive,
    FirstUse,
    Removal,
    FirstLaunch,
    Resolve,
    Await,
    Reset,
    Snapshot,
];

impl Operation {
    pub fn is_threaded(self) -> bool {
        !matches!(self, FirstUse | Removal | FirstLaunch | Reset | Snapshot)
    }
}

#[derive(Clone, Copy)]
pub struct Case {
    pub operation: Operation,
    pub interface: Interface,
    /// Sizes are drawn from half of this up to this.
    pub bytes: usize,
    pub globals: usize,
    /// Only for the operations that need modules.
    pub images: usize,
    pub threads: usize,
    pub seed: u64,
}

impl std::fmt::Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { operation, interface, bytes, globals, threads, .. } = self;
        write!(f, "{operation:?} {interface:?}: {globals} globals of {bytes} B, {threads} threads")
    }
}

/// One operation by a thread, on the globals drawn for it, with its buffer.
type Step<'a> = dyn Fn(usize, &[usize], &mut Vec<u8>) -> AnyResult + Sync + 'a;

/// A case's globals. Each holds the start of `source`, before and after every operation.
pub struct Scene<'a> {
    pub case: Case,
    pub driver: &'a dyn Driver,
    pub context: Context,
    pub queues: Vec<dg_queue>,
    pub globals: Vec<Named>,
    pub source: Vec<u8>,
    /// A copy of each value. First uses upload these, as the library uploads its own.
    pub initial: Vec<Vec<u8>>,
}

impl Case {
    /// Gives `None` if the driver has no plain calls to compare with.
    pub fn measure(self, driver: &dyn Driver) -> AnyResult<Option<Times>> {
        if matches!(self.operation, FirstLaunch | Resolve) && !driver.has_modules() {
            return Ok(None);
        }
        let (registry, mut dice) = (Registry::new(), Dice(self.seed));
        let words: Vec<_> = (0..self.bytes.div_ceil(8)).map(|_| dice.next() | 1).collect();
        let source = device_global::bytemuck::cast_slice(&words)[..self.bytes].to_vec();
        let declare = |number| {
            Named::declare(&registry, number, &source[..self.bytes - dice.below(self.bytes / 2)])
        };
        let globals: Vec<_> = (0..self.globals.max(if self.operation == Copy { 2 } else { 1 }))
            .map(declare)
            .collect::<AnyResult<_>>()?;
        driver.bind()?;
        let context = driver.builder()?.registry(&registry).attach()?;
        let queues = (0..self.threads)
            .map(|_| context.create_queue(0).map(dg_queue))
            .collect::<Result<_, _>>()?;
        let initial = globals.iter().map(|global| source[..global.size()].to_vec()).collect();
        let scene = Scene { case: self, driver, context, queues, globals, source, initial };
        let times = match self.operation {
            FirstUse | Removal => scene.life()?,
            FirstLaunch => scene.first_launch()?,
            Reset | Snapshot => scene.measure_state()?,
            Resolve => scene.resolve()?,
            _ => scene.copies()?,
        };
        scene.context.teardown()?;
        Ok(Some(times))
    }
}

impl Scene<'_> {
    pub fn raw_queue(&self, thread: usize) -> usize {
        self.queues[thread].0.raw().0
    }

    pub fn value(&self, global: usize) -> &[u8] {
        &self.source[..self.globals[global].size()]
    }

    fn make_plain(&self) -> AnyResult<Vec<u64>> {
        let make = |global: usize| {
            let address = self.driver.allocate(self.value(global).len())?;
            self.driver.write(self.raw_queue(0), address, &self.initial[global]).map(|()| address)
        };
        let addresses = (0..self.globals.len()).map(make).collect::<AnyResult<_>>()?;
        self.driver.synchronize(self.raw_queue(0)).map(|()| addresses)
    }

    fn free_plain(&self, addresses: &[u64]) -> AnyResult {
        addresses
            .iter()
            .zip(&self.globals)
            .try_for_each(|(&address, global)| self.driver.free(address, global.size()))
    }

    /// Checks a sample of the globals at these addresses.
    pub fn verify(&self, address: impl Fn(usize) -> AnyResult<u64>) -> AnyResult {
        for global in (0..self.globals.len()).step_by(self.globals.len().div_ceil(8)) {
            let (value, mut seen) = (self.value(global), [0; 64]);
            let start = value.len().saturating_sub(seen.len());
            self.driver.read(
                self.raw_queue(0),
                &mut seen[..value.len() - start],
                address(global)? + start as u64,
            )?;
            assert_eq!(seen[..value.len() - start], value[start..]);
        }
        Ok(())
    }

    pub fn our_address(&self, global: usize) -> AnyResult<u64> {
        self.case.interface.address(&self.queues[0], &self.globals[global])
    }

    pub fn rounds(&self) -> usize {
        if self.globals.len() > 5000 || self.case.bytes * self.globals.len() > 32 << 20 {
            3
        } else {
            9
        }
    }

    /// Makes every global by a call of its own, and frees them all.
    fn life(&self) -> AnyResult<Times> {
        let pick = |made, freed| if self.case.operation == FirstUse { made } else { freed };
        let ours = || {
            let made = time(1, || {
                (0..self.globals.len())
                    .try_for_each(|global| self.our_address(global).map(drop))?;
                self.driver.synchronize(self.raw_queue(0))
            })?;
            self.verify(|global| self.our_address(global))?;
            Ok(pick(made, time(1, || Ok(self.context.remove_associated_resources()?))?))
        };
        let plain = || {
            let mut addresses = Vec::new();
            let made = time(1, || self.make_plain().map(|made| addresses = made))?;
            self.verify(|global| Ok(addresses[global]))?;
            Ok(pick(made, time(1, || self.free_plain(&addresses))?))
        };
        in_turns(self.rounds(), ours, plain)
    }

    /// Resets every global, or takes a snapshot and restores it.
    fn measure_state(&self) -> AnyResult<Times> {
        let (Case { operation, interface, .. }, queue) = (self.case, self.raw_queue(0));
        let (plain, mut values) = (self.make_plain()?, self.initial.clone());
        self.context.make_ready()?;
        let ours = || {
            match operation {
                Reset => interface.reset_globals(&self.queues[0]),
                _ => interface.take_and_restore_snapshot(&self.queues[0]),
            }
            .and_then(|()| self.driver.synchronize(queue))
        };
        let mut theirs = || {
            for (&address, value) in plain.iter().zip(&mut values).filter(|_| operation == Snapshot)
            {
                self.driver.read(queue, value, address)?;
            }
            plain
                .iter()
                .zip(&values)
                .try_for_each(|(&address, value)| self.driver.write(queue, address, value))?;
            self.driver.synchronize(queue)
        };
        let times = in_turns(self.rounds(), || time(1, ours), || time(1, &mut theirs))?;
        self.verify(|global| self.our_address(global))?;
        self.free_plain(&plain).map(|()| times)
    }

    fn copies(&self) -> AnyResult<Times> {
        let Case { operation, interface, bytes, threads, seed, .. } = self.case;
        let (driver, count, lock) = (self.driver, self.globals.len(), Mutex::new(()));
        let in_batch = if matches!(operation, WriteBatch | ReadBatch) {
            count.min(1 + seed as usize % 2000)
        } else {
            1
        };
        let steps =
            ((8 << 20) / (bytes * in_batch * threads)).clamp(1, 400_usize.div_ceil(in_batch));
        let plain = self.make_plain()?;
        self.context.make_ready()?;

        // Each thread reads into a buffer of its own, whose pages have been touched.
        let buffers: Vec<_> =
            (0..threads).map(|_| Mutex::new(vec![1_u8; bytes * in_batch])).collect();
        let run = |step: &Step<'_>| {
            let mut dice = Dice(seed);
            // Threads take turns at one global in exclusive use, and otherwise have their own.
            let mut draw = |thread| {
                if operation == Exclusive {
                    0
                } else {
                    thread + threads * dice.below(count / threads)
                }
            };
            let draws: Vec<Vec<_>> = (0..threads)
                .map(|thread| (0..steps * in_batch).map(|_| draw(thread)).collect())
                .collect();
            let ready = std::sync::Barrier::new(threads);
            let elapsed = Mutex::new(0.0_f64);
            on_threads(threads, |thread| {
                driver.bind().and(driver.synchronize(self.raw_queue(thread)))?;
                let buffer = &mut *buffers[thread].lock().expect("no thread panics");
                ready.wait();
                let own = time(steps * threads, || {
                    draws[thread]
                        .chunks(in_batch)
                        .try_for_each(|drawn| step(thread, drawn, buffer))?;
                    driver.synchronize(self.raw_queue(thread))
                })?;
                if matches!(operation, Read | ReadAsync | Await | ReadBatch) {
                    assert!(buffer.starts_with(self.value(draws[thread][(steps - 1) * in_batch])));
                }
                let mut slowest = elapsed.lock().expect("no thread panics");
                *slowest = slowest.max(own);
                Ok(())
            })?;
            Ok(elapsed.into_inner()?)
        };
        let other = |global| ((global + 1) % count, bytes - bytes / 2);

        let ours = |thread: usize, drawn: &[usize], buffer: &mut Vec<u8>| {
            let (queue, global, value) =
                (&self.queues[thread], &self.globals[drawn[0]], self.value(drawn[0]));
            let all = || drawn.iter().map(|&global| &self.globals[global]).collect::<Vec<_>>();
            match operation {
                Write => interface.write(queue, global, value),
                WriteBlocking => interface.write_blocking(queue, global, value),
                Read => interface.read(queue, global, &mut buffer[..value.len()]),
                ReadAsync | Await => {
                    buffer.resize(value.len(), 0);
                    interface
                        .read_async(queue, global, std::mem::take(buffer), operation == Await)
                        .map(|filled| *buffer = filled)
                }
                Copy => interface.copy(queue, &self.globals[other(drawn[0]).0], global, other(0).1),
                WriteBatch => interface.write_batch(queue, &all(), &self.source),
                ReadBatch => interface.read_batch(queue, &all(), buffer),
                _ => interface.exclusive(queue, global, || interface.write(queue, global, value)),
            }
        };
        let theirs = |thread: usize, drawn: &[usize], buffer: &mut Vec<u8>| {
            let (queue, address, value) =
                (self.raw_queue(thread), plain[drawn[0]], self.value(drawn[0]));
            match operation {
                Write | WriteBatch => drawn
                    .iter()
                    .try_for_each(|&global| driver.write(queue, plain[global], self.value(global))),
                Read | ReadAsync | Await | ReadBatch => {
                    buffer.resize(buffer.len().max(value.len()), 0);
                    let mut rest = &mut buffer[..];
                    let mut part = |global| {
                        rest.split_off_mut(..self.value(global).len()).expect("the buffer has room")
                    };
                    drawn
                        .iter()
                        .try_for_each(|&global| driver.read(queue, part(global), plain[global]))
                }
                Copy => driver.copy(queue, plain[other(drawn[0]).0], address, other(0).1),
                _ => {
                    let _held = (operation == Exclusive).then(|| lock.lock());
                    driver.write(queue, address, value).and_then(|()| driver.synchronize(queue))
                }
            }
        };
        let times = in_turns(
            if bytes * in_batch > 16 << 20 { 3 } else { 9 },
            || run(&ours),
            || run(&theirs),
        )?;
        self.verify(|global| self.our_address(global))
            .and(self.verify(|global| Ok(plain[global])))?;
        self.free_plain(&plain).map(|()| times)
    }
}

/// Prints how our time grows with each tenfold of the work.
pub fn print_growth(driver: &dyn Driver) -> AnyResult {
    let base = Case {
        operation: FirstUse,
        interface: Interface::Typed,
        bytes: 100,
        globals: 1,
        images: 1,
        threads: 1,
        seed: 1999,
    };
    let ladders: [(&str, &dyn Fn(usize) -> Case); 7] = [
        ("FirstUse, 1,000 to 100,000 globals", &|n| Case { globals: 1000 * n, ..base }),
        ("Removal, 1,000 to 100,000 globals", &|n| Case {
            operation: Removal,
            globals: 1000 * n,
            ..base
        }),
        ("FirstLaunch, 10 to 1,000 images", &|n| Case {
            operation: FirstLaunch,
            globals: 100 * n,
            images: 10 * n,
            ..base
        }),
        ("WriteBatch, 20 to 2,000 globals", &|n| Case {
            operation: WriteBatch,
            globals: 20 * n,
            ..base
        }),
        ("ReadBatch, 20 to 2,000 globals", &|n| Case {
            operation: ReadBatch,
            globals: 20 * n,
            ..base
        }),
        ("Write, 2.5 to 250 MB", &|n| Case { operation: Write, bytes: 2_500_000 * n, ..base }),
        ("Read, 2.5 to 250 MB", &|n| Case { operation: Read, bytes: 2_500_000 * n, ..base }),
    ];
    println!("the time for ten times the work, twice over; ours, and then the plain calls':");
    for (name, case) in ladders {
        let times = [1, 10, 100]
            .into_iter()
            .map(|n| case(n).measure(driver))
            .collect::<AnyResult<Option<Vec<_>>>>()?;
        if let Some([first, second, third]) = times.as_deref() {
            let growth = |side: fn(&Times) -> f64| {
                format!("{:6.1}× {:6.1}×", side(second) / side(first), side(third) / side(second))
            };
            println!("{}  {}  {name}", growth(|times| times.ours), growth(|times| times.baseline));
        }
    }
    Ok(())
}
