//! The table of a registry's globals.
//!
//! A global is in the table while the host declares it or an image uses it. Contexts are told of a
//! removal after the lock is released.

mod values;

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};

use hashbrown::{DefaultHashBuilder, HashMap, HashTable};

use super::declaration::{Declaration, Storage};
use super::entry::{
    ImageDeclaration, InitialState, Registration, RegistryEntry, ValueOrigin, is_all_zeros,
};
use super::record::GlobalRecord;
use crate::error::{Error, Result, error, run_all};
use crate::limits;
use crate::sync::{RwLock, RwLockWriteGuard, fork, rank};

/// The registration id of a static, which cannot be unregistered.
pub(crate) const PERMANENT: u64 = u64::MAX;

/// A context that is attached to the registry.
pub(crate) trait Observer: Send + Sync {
    /// Removes the instances of globals that have left the registry.
    fn remove_instances(&self, removed: &[Arc<GlobalRecord>]) -> Result<()>;

    /// The user has dropped the last handle through which the values could be reached.
    fn abandon(self: Arc<Self>);
}

#[derive(Default)]
pub(crate) struct Declarations(RwLock<RegistryState, rank::Registry>);

#[derive(Default)]
struct RegistryState {
    hasher: DefaultHashBuilder,
    by_name: HashTable<Arc<GlobalRecord>>,
    by_address: HashMap<usize, Arc<GlobalRecord>>,
    /// By the records' index.
    entries: Vec<Option<RegistryEntry>>,
    free_indices: Vec<u32>,
    /// How many loaded modules have a variable of their own with each name.
    variable_counts: HashMap<Box<str>, u32>,
    last_image_number: u32,
    observers: Vec<Weak<dyn Observer>>,
    /// The result of `list_initial_states`, until a declaration changes.
    initial_states: Option<Arc<[InitialState]>>,
}

fn shadowed_error(name: &str) -> Error {
    error!(
        Mismatch,
        "it is a shared global, but a module has a plain variable of this name, which would be a \
         second value; use DEVICE_GLOBAL in that module, declare it as image scope, or rename one"
    )
    .for_global(name)
}

impl RegistryState {
    #[inline]
    fn find(&self, name: &str) -> Option<&Arc<GlobalRecord>> {
        self.by_name.find(self.hasher.hash_one(name), |record| *record.name == *name)
    }

    /// Returns `None` for a global that has been removed, or is of another registry.
    #[inline]
    fn get_entry(&mut self, record: &GlobalRecord) -> Option<&mut RegistryEntry> {
        let entry = self.entries.get_mut(record.index as usize)?.as_mut();
        entry.filter(|entry| std::ptr::eq(&*entry.record, record))
    }

    #[inline]
    fn require_entry(&mut self, record: &GlobalRecord) -> Result<&mut RegistryEntry> {
        record.check_usable()?;
        let foreign = || record.annotate(error!(WrongContext, "it belongs to another registry"));
        self.get_entry(record).ok_or_else(foreign)
    }

    fn create_entry(
        &mut self,
        name: &str,
        size: usize,
        storage: Storage,
    ) -> Result<&mut RegistryEntry> {
        let index = match self.free_indices.pop() {
            Some(index) => index,
            None => {
                let count = self.entries.len();
                limits::check("the number of globals", count + 1, limits::MAX_GLOBALS)?;
                self.entries.push(None);
                count as u32
            }
        };
        let record = Arc::new(GlobalRecord::new(name.into(), size, storage, index));
        Ok(self.entries[index as usize].insert(RegistryEntry::new(record)))
    }

    #[inline]
    fn find_or_create(
        &mut self,
        name: &str,
        size: usize,
        storage: Storage,
    ) -> Result<&mut RegistryEntry> {
        let index = match self.find(name) {
            Some(record) => record.index,
            None => self.create_named_entry(name, size, storage)?,
        };
        Ok(self.entries[index as usize].as_mut().expect("a record with a name has an entry"))
    }

    fn create_named_entry(&mut self, name: &str, size: usize, storage: Storage) -> Result<u32> {
        limits::check_name(name)?;
        limits::check("the size", size, limits::MAX_GLOBAL_BYTES)?;
        if storage == Storage::Constant {
            limits::check("the size of a constant", size, limits::MAX_CONSTANT_BYTES)?;
        }
        if storage != Storage::Module && self.variable_counts.contains_key(name) {
            return Err(shadowed_error(name));
        }
        let record = self.create_entry(name, size, storage)?.record.clone();
        let hash = |record: &Arc<GlobalRecord>| self.hasher.hash_one(&*record.name);
        Ok(self.by_name.insert_unique(hash(&record), record, hash).get().index)
    }

    /// Adds to `records` each global that it has counted the image in, even if it then fails.
    fn add_image<'a>(
        &mut self,
        declarations: impl Iterator<Item = ImageDeclaration<'a>>,
        variable_names: &[Box<str>],
        default_origin: ValueOrigin,
        records: &mut Vec<Arc<GlobalRecord>>,
    ) -> Result<()> {
        self.initial_states = None;
        self.last_image_number = self.last_image_number.wrapping_add(1).max(1);
        let (image_number, mut initial_values) = (self.last_image_number, Vec::new());
        for declaration in declarations {
            let ImageDeclaration { name, size, storage, .. } = declaration;
            let mut add = || {
                let entry = self.find_or_create(name, size, storage)?;
                if std::mem::replace(&mut entry.last_image_number, image_number) == image_number {
                    return Err(error!(
                        Duplicate,
                        "the image lists it twice; compile files that are linked together with -rdc"
                    ));
                }
                entry.add_image(&declaration)?;
                records.push(entry.record.clone());
                if let Some(prefix) = declaration.initial {
                    initial_values.push((records.len() - 1, entry.extend_initial_value(prefix)?));
                }
                Ok(())
            };
            add().map_err(|error| error.for_global(name))?;
        }
        let is_shared = |name: &str| self.find(name).is_some_and(|found| !found.image_scope);
        if let Some(name) = variable_names.iter().find(|name| is_shared(name)) {
            return Err(shadowed_error(name));
        }

        // Nothing fails from here on.
        for (index, initial) in initial_values {
            if let Some(entry) = self.get_entry(&records[index]) {
                entry.initial = entry.initial.take().or(initial);
                entry.origin = ValueOrigin::Declared;
            }
        }
        for record in records.iter().filter(|_| default_origin != ValueOrigin::None) {
            if let Some(entry) =
                self.get_entry(record).filter(|entry| entry.origin < default_origin)
            {
                entry.origin = default_origin;
            }
        }
        for name in variable_names {
            *self.variable_counts.entry(name.clone()).or_default() += 1;
        }
        Ok(())
    }
}

impl Declarations {
    pub fn add_observer(&self, observer: Weak<dyn Observer>) {
        let observers = &mut self.0.write().observers;
        observers.retain(|observer| observer.strong_count() > 0);
        observers.push(observer);
    }

    #[inline]
    pub fn with_name<T>(
        &self,
        name: &str,
        read: impl FnOnce(&Arc<GlobalRecord>) -> T,
    ) -> Result<Option<T>> {
        fork::check()?;
        Ok(self.0.read().find(name).map(read))
    }

    #[inline]
    pub fn with_address<T>(
        &self,
        host_address: usize,
        read: impl FnOnce(&Arc<GlobalRecord>) -> T,
    ) -> Result<Option<T>> {
        fork::check()?;
        Ok(self.0.read().by_address.get(&host_address).map(read))
    }

    /// Returns the global with this host address, and the id of the registration that gave it.
    pub fn find_registration(
        &self,
        host_address: usize,
    ) -> Result<Option<(Arc<GlobalRecord>, u64)>> {
        fork::check()?;
        let state = self.0.read();
        let find = || {
            let entry =
                state.entries[state.by_address.get(&host_address)?.index as usize].as_ref()?;
            let found =
                entry.registrations.iter().find(|each| each.host_address == host_address)?;
            Some((entry.record.clone(), found.id))
        };
        Ok(find())
    }

    /// Returns the usable globals that the host declares and the library allocates, oldest first.
    pub fn list_declared(&self) -> Vec<Arc<GlobalRecord>> {
        let state = self.0.read();
        let records = state.entries.iter().flatten().map(|entry| &entry.record);
        let is_listed = |record: &&Arc<GlobalRecord>| {
            record.is_declared() && !record.image_scope && record.check_usable().is_ok()
        };
        let mut records: Vec<_> = records.filter(is_listed).cloned().collect();
        records.sort_unstable_by_key(|record| record.id);
        records
    }

    /// Returns the name of the Rust type that the host has declared.
    pub fn get_type_name(&self, record: &GlobalRecord) -> Result<&'static str> {
        Ok(self.0.write().require_entry(record)?.type_name.0())
    }

    pub fn count_globals(&self) -> usize {
        if fork::in_child() { 0 } else { self.0.read().by_name.len() }
    }

    /// Returns the globals that have these indices now.
    pub fn get_records(&self, indices: &[u32]) -> Vec<Arc<GlobalRecord>> {
        let state = self.0.read();
        let entries = indices.iter().filter_map(|&index| state.entries[index as usize].as_ref());
        entries.map(|entry| entry.record.clone()).collect()
    }

    pub(super) fn abandon_observers(&self) {
        let observers = self.0.read().observers.clone();
        observers.iter().filter_map(Weak::upgrade).for_each(Observer::abandon);
    }

    /// Fails for a global that has left this registry, or was never in it.
    pub fn check_contains(&self, record: &GlobalRecord) -> Result<()> {
        fork::check()?;
        self.0.write().require_entry(record).map(drop)
    }

    pub fn register(&self, declaration: Declaration, id: u64) -> Result<Arc<GlobalRecord>> {
        fork::check()?;
        limits::check_name(&declaration.name)?;
        let name = declaration.name.clone();
        self.add_registration(declaration, id).map_err(|error| error.for_global(&name))
    }

    fn add_registration(&self, declaration: Declaration, id: u64) -> Result<Arc<GlobalRecord>> {
        let options = declaration.validate()?;
        let Declaration {
            name,
            size,
            storage,
            host_address,
            initial,
            initial_address,
            type_name,
            ..
        } = declaration;
        let initial = initial.transpose()?.filter(|bytes| !is_all_zeros(bytes));
        let mut state = self.0.write();
        if let Some(owner) = state.by_address.get(&host_address) {
            return Err(error!(Duplicate, "its host address already belongs to {:?}", owner.name));
        }
        state.initial_states = None;
        let entry = state.find_or_create(&name, size, storage)?;
        let bytes = (initial_address == 0).then(|| initial.as_deref().unwrap_or_default());
        if bytes.is_some() {
            entry.read_deferred_value()?;
        }
        entry.check_host_declaration((size, storage), options, bytes)?;
        if entry.record.options.set(options).is_ok() {
            entry.type_name = type_name;
        }
        entry.initial = entry.initial.take().or_else(|| initial.map(Arc::new));
        entry.origin = ValueOrigin::Declared;
        entry.registrations.push(Registration { id, host_address, initial_address });
        let record = entry.record.clone();
        if host_address != 0 {
            state.by_address.insert(host_address, record.clone());
        }
        Ok(record)
    }

    pub(super) fn mark_conflict(&self, name: &str) {
        self.0.read().find(name).inspect(|record| record.has_conflict.store(true, Relaxed));
    }

    /// Undoes the registration `id`, or the latest.
    pub fn unregister(&self, record: &Arc<GlobalRecord>, id: Option<u64>) -> Result<()> {
        fork::check()?;
        let mut state = self.0.write();
        let entry = state.require_entry(record)?;
        let index = entry.registrations.iter().rposition(|each| id.is_none_or(|id| id == each.id));
        let is_last = entry.registrations.len() <= 1;
        match index {
            None if id.is_some() => return Err(error!(Unregistered, "it has been unregistered")),
            Some(index) if entry.registrations[index].id == PERMANENT => {
                return Err(error!(InvalidArgument, "a static cannot be unregistered"));
            }
            _ if is_last && entry.image_count > 0 => {
                return Err(error!(InUse, "a loaded image uses it; unload the image first"));
            }
            Some(index) => {
                let host_address = entry.registrations.remove(index).host_address;
                state.by_address.remove(&host_address);
            }
            None => {}
        }
        self.remove_records(state, if is_last { std::slice::from_ref(record) } else { &[] })
    }

    /// Registers all of an image's declarations, or none, and returns their globals in order.
    pub fn register_image<'a>(
        &self,
        declarations: impl Iterator<Item = ImageDeclaration<'a>>,
        variable_names: &[Box<str>],
        default_origin: ValueOrigin,
    ) -> Result<Vec<Arc<GlobalRecord>>> {
        let mut records = Vec::with_capacity(declarations.size_hint().0);
        let added =
            self.0.write().add_image(declarations, variable_names, default_origin, &mut records);
        match added {
            Ok(()) => Ok(records),
            Err(error) => self.unregister_image(&records, &[]).and(Err(error)),
        }
    }

    /// Creates a record for one image's own variable. No name finds it, and `unregister_image`
    /// removes it.
    pub fn register_variable(&self, name: &str, size: usize) -> Result<Arc<GlobalRecord>> {
        let mut state = self.0.write();
        let entry = state.create_entry(name, size, Storage::Module)?;
        entry.image_count = 1;
        Ok(entry.record.clone())
    }

    /// Undoes `register_image`. Globals that nothing else declares leave the registry.
    pub fn unregister_image(
        &self,
        records: &[Arc<GlobalRecord>],
        variable_names: &[Box<str>],
    ) -> Result<()> {
        let mut state = self.0.write();
        for name in variable_names {
            if let Some(count) = state.variable_counts.remove(name).filter(|&count| count > 1) {
                state.variable_counts.insert(name.clone(), count - 1);
            }
        }
        self.release(state, records, |entry| entry.image_count -= 1)
    }

    /// Keeps in the registry those of `records` that have a value but no host declaration, unless
    /// `insert` returns false. It does not prevent `unregister`.
    pub fn retain_undeclared(
        &self,
        records: &[Arc<GlobalRecord>],
        mut insert: impl FnMut(&Arc<GlobalRecord>) -> bool,
    ) {
        let mut state = self.0.write();
        for record in records.iter().filter(|record| !record.is_declared()) {
            if let Some(entry) = state.get_entry(record).filter(|entry| entry.is_started_undeclared)
            {
                entry.retain_count += u32::from(insert(record));
            }
        }
    }

    /// Undoes `retain_undeclared`.
    pub fn release_undeclared(&self, records: &[Arc<GlobalRecord>]) -> Result<()> {
        self.release(self.0.write(), records, |entry| entry.retain_count -= 1)
    }

    fn release(
        &self,
        mut state: RwLockWriteGuard<'_, RegistryState, rank::Registry>,
        records: &[Arc<GlobalRecord>],
        decrement: impl Fn(&mut RegistryEntry),
    ) -> Result<()> {
        let is_last_reference = |record: &&Arc<GlobalRecord>| {
            state.get_entry(record).is_some_and(|entry| {
                decrement(entry);
                !entry.is_referenced()
            })
        };
        let unreferenced: Vec<_> = records.iter().filter(is_last_reference).cloned().collect();
        self.remove_records(state, &unreferenced)
    }

    fn remove_records(
        &self,
        mut state: RwLockWriteGuard<'_, RegistryState, rank::Registry>,
        records: &[Arc<GlobalRecord>],
    ) -> Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        state.initial_states = None;
        for record in records {
            record.is_removed.store(true, SeqCst);
            state.entries[record.index as usize] = None;
            let hash = state.hasher.hash_one(&*record.name);
            if let Ok(found) = state.by_name.find_entry(hash, |each| Arc::ptr_eq(each, record)) {
                found.remove();
            }
        }
        let observers = state.observers.clone();
        drop(state);
        let observers = observers.iter().filter_map(Weak::upgrade);
        let result = run_all(observers.map(|observer| observer.remove_instances(records)));
        self.0.write().free_indices.extend(records.iter().map(|record| record.index));
        result
    }
}
