//! The values of a (device, context) as a whole: reset, snapshot and restore.

use std::ops::Range;

use super::event::Dependencies;
use super::global::Global;
use super::pending::{Pending, ReadValues};
use crate::context::{Event, Queue};
use crate::error::{ErrorKind, Result, error};
use crate::limits;
use crate::registry::{InitialState, Registry};
use crate::transfer::{self, Span, Target, TargetKind, Write};

/// The values of globals, by name, in host memory. See [`Queue::enqueue_snapshot`].
///
/// To store one, write out what [`iter`](Self::iter) gives, and [`push`](Self::push) those pairs to an
/// empty one.
#[derive(Clone, Default)]
pub struct Snapshot {
    names: String,
    name_ranges: Vec<Range<usize>>,
    values: ReadValues,
}

impl Snapshot {
    /// The name and the bytes of each global.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &[u8])> + Clone {
        let names = self.name_ranges.iter().map(|range| &self.names[range.clone()]);
        names.enumerate().map(|(index, name)| (name, self.values.get(index)))
    }

    /// Adds a copy of a value. A later value of one name wins.
    pub fn push(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        limits::check_name(name)?;
        self.values.push(bytes).map(|()| self.add_name(name))
    }

    fn add_name(&mut self, name: &str) {
        self.name_ranges.push(self.names.len()..self.names.len() + name.len());
        self.names += name;
    }
}

impl std::fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_map().entries(self.iter().map(|(name, bytes)| (name, bytes.len()))).finish()
    }
}

impl Registry {
    /// Lists the globals that the host or a loaded image declares, but for those in image scope.
    pub fn list_globals(&self) -> Result<Vec<Global>> {
        let states = self.declarations().list_initial_states()?;
        Ok(states
            .iter()
            .map(|(record, _)| Global::new(TargetKind::Registered(record.clone(), None)))
            .collect())
    }
}

impl<T: ?Sized, A> Global<T, A> {
    /// Enqueues a write of the initial value, whatever the host access. The address stays the same, so
    /// graphs and views stay valid, and a graph can capture it.
    pub fn reset(&self, queue: &Queue) -> Result<Event> {
        let state =
            queue.state().instances.declarations.get_initial_state(self.allocated_record()?)?;
        queue.reset_all(&[state]).map_err(|error| error.for_global(self.name()))
    }
}

/// Returns the whole of each global. A span needs its own target only in image scope.
fn list_spans<'a>(any_target: &'a Option<Target>, states: &'a [InitialState]) -> Vec<Span<'a>> {
    let create = |target| {
        states.iter().map(move |(record, _)| Span { target, record, offset: 0, len: record.size })
    };
    any_target.as_ref().map_or(Vec::new(), |target| create(target).collect())
}

fn create_any_target(states: &[InitialState]) -> Option<Target> {
    states.first().map(|(record, _)| Target(TargetKind::Registered(record.clone(), None)))
}

impl Queue {
    /// Does [`Global::reset`] for every global that [`Registry::list_globals`] gives, as one batch.
    pub fn reset_globals(&self) -> Result<Event> {
        self.with_all_globals(|states| self.reset_all(states))
    }

    /// Enqueues a read of every global that [`Registry::list_globals`] gives, used yet or not and
    /// whatever its host access.
    pub fn enqueue_snapshot(&self) -> Result<Pending<Snapshot>> {
        self.with_all_globals(|states| {
            let (target, mut snapshot) = (create_any_target(states), Snapshot::default());
            states.iter().for_each(|(record, _)| snapshot.add_name(&record.name));
            Pending::read_spans(self, &list_spans(&target, states), |values| Snapshot {
                values,
                ..snapshot
            })
        })
    }

    /// Enqueues writes of a snapshot's values, which may be from another device, context or process.
    /// Other globals keep theirs. If a name or a size does not match, nothing is written.
    pub fn restore_snapshot(&self, snapshot: &Snapshot) -> Result<Event> {
        let registry = self.context().registry();
        let globals =
            snapshot.iter().map(|(name, _)| registry.find(name)).collect::<Result<Vec<_>>>()?;
        let writes = globals.iter().zip(snapshot.iter()).map(|(global, (name, bytes))| {
            let (span, len) = (global.target.whole_span()?, bytes.len());
            if span.len != len {
                return Err(error!(
                    Mismatch,
                    "it has {} bytes, but the snapshot has {len}", span.len
                )
                .for_global(name));
            }
            Ok(Write { span, bytes })
        });
        self.write_spans(Dependencies::default(), &writes.collect::<Result<Vec<_>>>()?)
    }

    fn with_all_globals<T>(&self, work: impl Fn(&[InitialState]) -> Result<T>) -> Result<T> {
        loop {
            match work(&self.state().instances.declarations.list_initial_states()?) {
                // Another thread has unregistered one meanwhile.
                Err(error) if error.kind() == ErrorKind::Unregistered => {}
                result => return result,
            }
        }
    }

    fn reset_all(&self, states: &[InitialState]) -> Result<Event> {
        let target = create_any_target(states);
        let (mut writes, mut zeroed) = (Vec::with_capacity(states.len()), Vec::new());
        for (span, (_, initial)) in list_spans(&target, states).into_iter().zip(states) {
            match initial.as_deref().map(|bytes| &**bytes).or(crate::copy::ZEROS.get(..span.len)) {
                Some(bytes) => writes.push(Write { span, bytes }),
                None => zeroed.push(span),
            }
        }
        let written = self.write_spans(Dependencies::default(), &writes)?;
        zeroed.into_iter().try_fold(written, |_, span| {
            self.enqueue_copy(span, |scope, encoder| transfer::zero(scope, encoder, span))
        })
    }
}
