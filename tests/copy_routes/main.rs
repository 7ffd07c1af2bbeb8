//! The routes that the library selects, where all of them give the right values: which calls it
//! makes, what it waits for, and what it holds. They run on the stepped back end, so they are exact.

mod attaching;
mod copies;
mod images;
mod memory;
mod pools;
mod staging;

use std::sync::{Arc, Mutex};

use device_global::backend::{Endpoint, Memory, RawQueue, Table};
use device_global::testing::fixture::{Fixture, get_error_kind};
use device_global::testing::{
    Adapted, Adaptor, Audit, Call, Faults, HostPlatform, Operation, Platform, Program, Programmed,
    SteppedPlatform,
};
use device_global::{
    Context, ContextBuilder, Declaration, ErrorKind, Global, Placement, Queue, Registry, Result,
};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Notes the calls that move or allocate bytes, each with its queue.
#[derive(Clone, Default)]
struct Trace(Arc<Mutex<Vec<Traced>>>);

struct Traced {
    text: String,
    queue: Option<RawQueue>,
    /// The address of ordinary host memory that a copy reads.
    source: Option<usize>,
}

impl Adaptor for Trace {
    fn after(&self, call: &Call<'_>) {
        let side = |endpoint| match endpoint {
            Endpoint::Host(_) => "host",
            Endpoint::Device(_, Memory::Allocated(Placement::PinnedHost)) => "pinned",
            Endpoint::Device(..) => "device",
        };
        let text = match (call.operation, call.range, call.transfer, call.table) {
            (Operation::Allocate, Some((_, len)), ..) => format!("allocate {len}"),
            (Operation::Zero, Some((_, len)), ..) => format!("zero {len}"),
            (_, _, Some(copy), _) => {
                let blocking = if copy.blocking { " blocking" } else { "" };
                format!("{}>{} {}{blocking}", side(copy.from), side(copy.to), copy.len)
            }
            (.., Some((pieces, Table::Inline(_)))) => format!("scatter {pieces} inline"),
            (.., Some((pieces, Table::Device(_)))) => format!("scatter {pieces} uploaded"),
            _ => return,
        };
        let source = match call.transfer.map(|copy| copy.from) {
            Some(Endpoint::Host(pointer)) => Some(pointer.addr()),
            _ => None,
        };
        self.0.lock().unwrap().push(Traced { text, queue: call.queue, source });
    }
}

/// A fixture of two devices on the stepped back end, with a trace.
struct TracedFixture {
    inner: Fixture,
    platform: SteppedPlatform,
    trace: Trace,
}

impl std::ops::Deref for TracedFixture {
    type Target = Fixture;

    fn deref(&self) -> &Fixture {
        &self.inner
    }
}

impl TracedFixture {
    fn new(profile: HostPlatform) -> Result<Self> {
        let (platform, trace) = (SteppedPlatform::new(profile), Trace::default());
        let native = platform.native(2)?;
        let builder = native.builder()?.wrap(|backend| Adapted::new(backend, trace.clone()));
        let inner = Fixture::attach(builder, (native, &Registry::new()), |native, context| {
            native.queue(context, 0)
        })?;
        Ok(Self { inner, platform, trace })
    }

    /// Declares a global whose bytes are all `byte`.
    fn declare(&self, name: &str, size: usize, byte: u8) -> Result<Global> {
        self.registry.register(Declaration::new(name, size).initial(vec![byte; size]))
    }

    /// Declares a global of zeros, and makes its instance.
    fn create_instance(&self, name: &str, size: usize) -> Result<Global> {
        let global = self.registry.register(Declaration::new(name, size))?;
        global.address(&self.queue)?;
        self.queue.synchronize()?;
        Ok(global)
    }

    /// Declares globals of these sizes and bytes, and loads a program that has them all.
    fn declare_and_load(&self, prefix: &str, globals: &[(usize, u8)]) -> Result<Programmed> {
        let mut program = Program::default();
        for (number, &(size, byte)) in globals.iter().enumerate() {
            let name = format!("{prefix}{number}");
            self.declare(&name, size, byte)?;
            program.globals.push((name, size));
        }
        self.load_program(&program)
    }

    /// Lists what `work` copies and allocates. Work on another queue is marked "auxiliary".
    fn trace_calls<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<Vec<String>> {
        self.trace.0.lock().unwrap().clear();
        work()?;
        let describe = |Traced { text, queue, .. }: &Traced| match queue {
            Some(queue) if *queue != self.queue.raw() => format!("{text} auxiliary"),
            _ => text.clone(),
        };
        Ok(self.trace.0.lock().unwrap().iter().map(describe).collect())
    }

    /// Whether `work` has the driver read host memory at this address.
    fn is_copied_from<T>(&self, address: usize, work: impl FnOnce() -> Result<T>) -> Result<bool> {
        self.trace_calls(work)?;
        Ok(self.trace.0.lock().unwrap().iter().any(|traced| traced.source == Some(address)))
    }

    fn run_all_work(&self) {
        while self.platform.step(0) {}
    }

    #[track_caller]
    fn finish(self) -> Result<()> {
        self.inner.finish()?;
        assert_eq!(self.platform.violations(), [""; 0]);
        Ok(())
    }
}
