//! What the library should hold. It is plain data, and calls nothing of the library.

use std::collections::BTreeMap;

use super::model_inputs::{NATIVE_OF, REGISTRY_OF, pattern};
use super::{Name, Options};
use crate::ErrorKind::{self, *};
use crate::{HostAccess, Placement};

/// The errors that a call may give. It must give one, unless there are none.
pub(super) type Refusals = Vec<ErrorKind>;

/// Collects the kinds whose condition holds.
pub(super) fn refusals<const N: usize>(conditions: [(bool, ErrorKind); N]) -> Refusals {
    conditions.into_iter().filter_map(|(holds, kind)| holds.then_some(kind)).collect()
}

/// Indexes [`Expected::globals`].
pub(super) type GlobalId = usize;
/// Indexes [`Expected::instances`].
pub(super) type InstanceId = usize;

/// A global of a registry, or a variable of one image.
pub(super) struct Global {
    pub name: Name,
    pub size: usize,
    pub registry: usize,
    pub is_alive: bool,
    pub host: Option<Options>,
    /// The number and the host address of each.
    pub registrations: Vec<(usize, u8)>,
    pub images: usize,
    /// The contexts that keep its value, having dropped its image.
    pub retaining_contexts: Vec<usize>,
    pub may_start_undeclared: bool,
    pub started_undeclared: bool,
}

pub(super) struct Instance {
    pub value: Vec<u8>,
    pub address: Option<u64>,
}

/// Nothing is ever deleted, because stale handles and graphs refer to what has gone.
#[derive(Default)]
pub(super) struct Expected {
    pub globals: Vec<Global>,
    pub instances: Vec<Instance>,
    /// The instance of each (context, device, global).
    pub live: BTreeMap<(usize, usize, GlobalId), InstanceId>,
    registrations: usize,
}

fn natural_alignment(size: usize) -> usize {
    if size == 0 { 1 } else { (1 << size.trailing_zeros()).min(4096) }
}

/// What makes the instances of two host halves differ.
fn shape(options: &Options, size: usize) -> (u8, usize, Placement) {
    let alignment = options.asked_alignment().max(natural_alignment(size));
    (if size == 0 { 0 } else { options.initial }, alignment, options.placement)
}

impl Global {
    pub fn options(&self) -> Options {
        self.host.unwrap_or_default()
    }

    pub fn refusals_of_use(&self, context: usize) -> Refusals {
        refusals([
            (!self.is_alive, Unregistered),
            (self.registry != REGISTRY_OF[context], WrongContext),
            (self.host.is_none() && !self.may_start_undeclared, Undeclared),
        ])
    }

    pub fn refusals_of_copy(&self, (offset, len): (usize, usize), writes: bool) -> Refusals {
        let one_way = if writes { HostAccess::Write } else { HostAccess::Read };
        refusals([
            (![HostAccess::ReadWrite, one_way].contains(&self.options().access), AccessDenied),
            (offset.checked_add(len).is_none_or(|end| end > self.size), OutOfBounds),
        ])
    }
}

impl Expected {
    pub fn find(&self, registry: usize, name: Name) -> Option<GlobalId> {
        let is_it = |global: &Global| (global.registry, global.name) == (registry, name);
        self.globals.iter().rposition(|global| global.is_alive && is_it(global))
    }

    pub fn add_global(&mut self, registry: usize, name: Name, size: usize) -> GlobalId {
        self.globals.push(Global {
            name,
            size,
            registry,
            is_alive: true,
            host: None,
            registrations: Vec::new(),
            images: 0,
            retaining_contexts: Vec::new(),
            may_start_undeclared: false,
            started_undeclared: false,
        });
        self.globals.len() - 1
    }

    pub fn refusals_of_register(&self, registry: usize, name: Name, new: &Options) -> Refusals {
        let Some(global) = self.find(registry, name).map(|id| &self.globals[id]) else {
            return Vec::new();
        };
        let (size, address) = (new.size(name), new.host_address % 3);
        let reshapes = shape(&global.options(), size) != shape(new, size);
        refusals([
            (address != 0 && global.registrations.iter().any(|old| old.1 == address), Duplicate),
            (global.host.is_some_and(|old| !(old.shared && new.shared)), Duplicate),
            (global.host.is_some_and(|old| reshapes || old.access != new.access), Mismatch),
            (global.started_undeclared && reshapes, Mismatch),
            (global.size != size, Mismatch),
        ])
    }

    /// Gives the global and the registration's number.
    pub fn register(&mut self, registry: usize, name: Name, new: Options) -> (GlobalId, usize) {
        let found = self.find(registry, name);
        let id = found.unwrap_or_else(|| self.add_global(registry, name, new.size(name)));
        self.registrations += 1;
        self.globals[id].host = Some(new);
        self.globals[id].registrations.push((self.registrations, new.host_address % 3));
        (id, self.registrations)
    }

    /// A handle that was found by name has no registration of its own, and undoes the latest.
    pub fn refusals_of_unregister(&self, id: GlobalId, registration: Option<usize>) -> Refusals {
        let Global { is_alive, registrations, images, .. } = &self.globals[id];
        let is_undone = registration.is_some_and(|ours| registrations.iter().all(|r| r.0 != ours));
        refusals([
            (!is_alive || is_undone, Unregistered),
            (registrations.len() <= 1 && *images > 0, InUse),
        ])
    }

    pub fn unregister(&mut self, id: GlobalId, registration: Option<usize>) {
        let registrations = &mut self.globals[id].registrations;
        let undone = registration.or(registrations.last().map(|latest| latest.0));
        registrations.retain(|each| Some(each.0) != undone);
        if registrations.is_empty() {
            self.remove_global(id);
        }
    }

    /// Ends the globals that nothing declares any more.
    pub fn remove_unused_globals(&mut self) {
        for id in 0..self.globals.len() {
            let Global { is_alive, registrations, images, retaining_contexts, .. } =
                &self.globals[id];
            if *is_alive && registrations.len() + images + retaining_contexts.len() == 0 {
                self.remove_global(id);
            }
        }
    }

    fn remove_global(&mut self, id: GlobalId) {
        self.globals[id].is_alive = false;
        self.remove_instances(|_, global, _| global == id);
    }

    /// `is_removed` gets a context and a global.
    pub fn remove_instances(&mut self, is_removed: impl Fn(usize, GlobalId, &Global) -> bool) {
        self.live.retain(|&(context, _, id), _| !is_removed(context, id, &self.globals[id]));
    }

    /// Finds or makes an instance.
    pub fn instance(&mut self, context: usize, device: usize, id: GlobalId) -> InstanceId {
        *self.live.entry((context, device, id)).or_insert_with(|| {
            let global = &mut self.globals[id];
            global.started_undeclared |= global.host.is_none();
            let value = pattern(global.options().initial, global.size);
            self.instances.push(Instance { value, address: None });
            self.instances.len() - 1
        })
    }

    /// Checks that an instance has one address, is aligned, and overlaps no other.
    pub fn learn_address(
        &mut self,
        (context, device, id): (usize, usize, GlobalId),
        address: u64,
    ) -> Result<(), String> {
        let instance = self.instance(context, device, id);
        let (global, known) = (&self.globals[id], &mut self.instances[instance].address);
        let (name, end) = (global.name, address + global.size as u64);
        if known.replace(address).is_some_and(|known| known != address) {
            return Err(format!("{name:?} has moved to {address:#x}"));
        }
        if name.is_variable() {
            return Ok(());
        }
        if !address.is_multiple_of(shape(&global.options(), global.size).1 as u64) {
            return Err(format!("{name:?} at {address:#x} is not aligned"));
        }
        for (&(other_context, _, other), &theirs) in &self.live {
            let Instance { value, address: start } = &self.instances[theirs];
            let other = self.globals[other].name;
            if theirs != instance
                && !other.is_variable()
                && NATIVE_OF[other_context] == NATIVE_OF[context]
                && start.is_some_and(|start| start < end && address < start + value.len() as u64)
            {
                return Err(format!("{name:?} at {address:#x} overlaps {other:?}"));
            }
        }
        Ok(())
    }
}
