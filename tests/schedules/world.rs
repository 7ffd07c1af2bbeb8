//! A context on the stepped back end, and the checks that end every scenario.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use device_global::testing::{
    Adapted, Adaptor, Call, Faults, HostPlatform, Native, Operation, Platform, Program, Programmed,
    SteppedPlatform,
};
use device_global::{Context, ErrorKind, Global, Queue, Registry, Result};

use crate::checker::{choose, fail, maybe_switch};

pub struct World {
    pub context: Context,
    /// `A`, `B` and `C`, which start at 100, 200 and 300.
    pub globals: [Global<[u32]>; 3],
    pub faults: Faults,
    pub native: Box<dyn Native>,
    platform: SteppedPlatform,
    destroyed: Destroyed,
}

/// Lets any back-end call be overtaken, and fails those that reach a destroyed native context.
#[derive(Clone, Default)]
struct Destroyed(Arc<AtomicBool>);

impl Adaptor for Destroyed {
    fn before(&self, call: &Call<'_>) -> Result<()> {
        maybe_switch();
        if self.0.load(Relaxed) && call.operation != Operation::IsAlive {
            fail(format!("{:?} is called after teardown has returned", call.operation));
        }
        Ok(())
    }
}

impl World {
    pub fn new() -> Arc<Self> {
        Self::on_one_of(&[HostPlatform::Plain, HostPlatform::LikeCuda, HostPlatform::Minimal])
    }

    pub fn on_one_of(kinds: &[HostPlatform]) -> Arc<Self> {
        let registry = Registry::new();
        let declare = |(name, initial): (_, u32)| registry.declare(name, &[initial][..]).unwrap();
        let globals = [("A", 100), ("B", 200), ("C", 300)].map(declare);
        let platform = SteppedPlatform::new(kinds[choose(kinds.len())]);
        // Whether work also ends when nobody waits for it.
        platform.drift((choose(2) == 1).then(|| choose(usize::MAX) as u64));
        Self::on(platform, &registry, globals)
    }

    /// Another context of the same driver and registry.
    pub fn sibling(&self) -> Arc<Self> {
        Self::on(self.platform.clone(), self.context.registry(), self.globals.clone())
    }

    fn on(
        platform: SteppedPlatform,
        registry: &Registry,
        globals: [Global<[u32]>; 3],
    ) -> Arc<Self> {
        let (native, destroyed, faults) =
            (platform.native(1).unwrap(), Destroyed::default(), Faults::new());
        let builder = native.builder().unwrap().registry(registry);
        let builder = builder.wrap(|backend| Adapted::new(backend, faults.clone()));
        let context =
            builder.wrap(|backend| Adapted::new(backend, destroyed.clone())).attach().unwrap();
        Arc::new(Self { context, globals, faults, native, platform, destroyed })
    }

    pub fn try_queue(&self) -> Result<Queue> {
        self.native.queue(&self.context, 0)
    }

    pub fn queue(&self) -> Queue {
        self.try_queue().unwrap()
    }

    /// Tears down, and checks that the driver saw no misuse and holds nothing.
    pub fn finish(&self) {
        self.context.teardown().unwrap();
        self.assert_released();
        assert_eq!(self.platform.violations(), [""; 0]);
        assert_eq!(self.platform.resources(), 0);
        assert_eq!(self.context.registry().reports().unwrap(), []);
    }

    fn assert_released(&self) {
        let report = self.context.report().unwrap();
        assert!(report.is_empty(), "{report}");
    }

    pub fn attach_again(&self) -> Result<Context> {
        let builder = self.native.builder()?.registry(self.context.registry());
        builder.wrap(|backend| Adapted::new(backend, self.destroyed.clone())).attach()
    }

    /// Loads a program with these globals, and then a variable `V` that starts at 400.
    pub fn try_load(&self, names: &[&str]) -> Result<Programmed> {
        let program = Program::new(names.iter().map(|&name| (name, 4)));
        Programmed::load(
            &*self.native,
            &self.context,
            &program.variable("V", 400_u32.to_ne_bytes()),
        )
    }

    pub fn load(&self, names: &[&str]) -> Programmed {
        self.try_load(names).unwrap()
    }

    /// Two queues, which are sometimes the same one.
    pub fn two_queues(&self) -> [Queue; 2] {
        let first = self.queue();
        [first.clone(), if choose(4) == 0 { first } else { self.queue() }]
    }

    /// Runs all work in a random order, and then reads a global.
    pub fn settled(&self, global: &Global<[u32]>) -> u32 {
        while self.platform.step(choose(8)) {}
        read(global, &self.queue()).unwrap()
    }

    /// Does what an application may: it destroys the native context as soon as teardown returns.
    pub fn tear_down_and_destroy(&self) {
        self.context.teardown().unwrap();
        self.destroyed.0.store(true, Relaxed);
        self.assert_released();
    }
}

pub fn read(global: &Global<[u32]>, queue: &Queue) -> Result<u32> {
    Ok(global.read_vec(queue)?[0])
}

/// Gives `None` for the one error that the race allows.
#[track_caller]
pub fn unless<T>(allowed: ErrorKind, result: Result<T>) -> Option<T> {
    match result {
        Err(error) if error.kind() == allowed => None,
        result => Some(result.unwrap()),
    }
}
