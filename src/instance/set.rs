//! Creates, finds and removes a context's instances.
//!
//! All that a call is missing is created as one batch, under one event. A device's lock is held from
//! the look-up to the publication, so racing threads create an instance once, and a failure
//! publishes nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;

use super::constant::{Constant, ConstantTable};
use super::create::{PendingInstance, assign_addresses, initialise};
use super::table::{Instance, InstanceTable};
use crate::backend::driver::ActiveDriver;
use crate::copy::Copier;
use crate::error::{Result, error};
use crate::memory::{AllocatedRange, MemoryPool};
use crate::queue::{CommandEncoder, CompletionQueue, PooledEvent, QueueId};
use crate::registry::{Declarations, GlobalRecord};
use crate::sync::{Mutex, rank};

pub(crate) struct InstanceSet {
    pub declarations: Arc<Declarations>,
    copier: Arc<Copier>,
    devices: Box<[DeviceInstances]>,
}

#[derive(Default)]
struct DeviceInstances {
    table: InstanceTable,
    constants: ConstantTable,
    /// Also the lock for changes to `table`.
    state: Mutex<DeviceState, rank::Instances>,
}

#[derive(Default)]
struct DeviceState {
    /// The initialisations that have not been seen complete, by number.
    pending: CompletionQueue<InitBatch>,
    last_batch_number: u64,
    /// A bit for each global that has an allocated instance, in words by its index over 64.
    live_indices: BTreeMap<u32, u64>,
}

struct InitBatch {
    number: u64,
    queue: QueueId,
    indices: SmallVec<u32, 4>,
}

/// Writes slots with the addresses of a call's instances, under the same event as their values.
type Bind<'a, 'g> = &'a mut dyn FnMut(&mut CommandEncoder<'g>, &[u64]) -> Result<()>;

impl DeviceState {
    fn find_batch(&self, number: u64) -> Option<&(PooledEvent, InitBatch)> {
        let entries = &self.pending.entries;
        entries.get(entries.binary_search_by_key(&number, |(_, batch)| batch.number).ok()?)
    }

    fn set_live(&mut self, indices: impl Iterator<Item = u32>, is_live: bool) {
        let mut indices = indices.peekable();
        while let Some(first) = indices.next() {
            let mut bits = 1 << (first % 64);
            while let Some(next) = indices.next_if(|next| next / 64 == first / 64) {
                bits |= 1 << (next % 64);
            }
            let word = self.live_indices.entry(first / 64).or_default();
            *word = if is_live { *word | bits } else { *word & !bits };
            if *word == 0 {
                self.live_indices.remove(&(first / 64));
            }
        }
    }
}

impl DeviceInstances {
    fn mark_ready(&self, batch: InitBatch) {
        batch.indices.into_iter().for_each(|index| self.table.mark_ready(index, batch.number));
    }

    fn release_seen_complete(&self, state: &mut DeviceState) {
        state.pending.release_seen_complete(usize::MAX, |batch| self.mark_ready(batch));
    }
}

impl InstanceSet {
    pub fn new(declarations: Arc<Declarations>, copier: Arc<Copier>, device_count: usize) -> Self {
        Self {
            declarations,
            copier,
            devices: (0..device_count).map(|_| Default::default()).collect(),
        }
    }

    /// Finds an instance whose initialisation has been seen complete. It takes no lock.
    #[inline(always)]
    pub fn find_ready(&self, device: usize, record: &GlobalRecord) -> Option<Instance<'_>> {
        self.devices[device].table.find_ready(record)
    }

    #[inline]
    pub fn get_constants(&self, device: usize) -> &ConstantTable {
        &self.devices[device].constants
    }

    /// Runs `work` on a constant while its instance is neither created nor removed.
    pub fn with_stable_constant<T>(
        &self,
        device: usize,
        record: &GlobalRecord,
        work: impl FnOnce(&mut Constant) -> T,
    ) -> T {
        let DeviceInstances { constants, state, .. } = &self.devices[device];
        let _state = state.lock();
        work(&mut constants.get_or_insert(record).lock())
    }

    /// Finds an instance, ready or not.
    pub fn find(&self, device: usize, record: &GlobalRecord) -> Option<Instance<'_>> {
        let DeviceInstances { table, state, .. } = &self.devices[device];
        let _state = state.lock();
        table.find(record).map(|(instance, _)| instance)
    }

    /// Creates the missing instances of distinct globals, and orders the encoder after all of them.
    /// Returns their addresses, and the event of the work if there was any.
    pub fn create_missing_instances<'g>(
        &self,
        encoder: &mut CommandEncoder<'g>,
        records: &[Arc<GlobalRecord>],
        mut bind: Option<Bind<'_, 'g>>,
    ) -> Result<(Vec<u64>, Option<PooledEvent>)> {
        let (index, driver) = (encoder.device(), encoder.driver());
        let (device, mut addresses) = (&self.devices[index], vec![0; records.len()]);
        let state = &mut *device.state.lock();
        state.pending.sweep(driver, |batch| device.mark_ready(batch))?;
        let mut missing = self.find_missing(encoder, state, records, &mut addresses)?;

        let _span = (!missing.is_empty()).then(|| {
            tracing::debug_span!("initialise", device = index, globals = missing.len()).entered()
        });
        let mut may_be_in_slots = false;
        let submitted = assign_addresses(encoder, &mut missing).and_then(|()| {
            missing.iter().for_each(|instance| addresses[instance.index] = instance.address);
            initialise(&self.copier, encoder, &missing)?;
            for instance in missing.iter().filter(|instance| instance.record.is_constant) {
                let constant = device.constants.get_or_insert(instance.record);
                constant.lock().initialise(&self.copier, encoder, instance.initial.as_ref())?;
            }
            may_be_in_slots = bind.is_some();
            bind.iter_mut().try_for_each(|bind| bind(encoder, &addresses))?;
            (encoder.has_unsubmitted_work() || !missing.is_empty())
                .then(|| encoder.submit())
                .transpose()
        });
        let event = submitted.map_err(|error| {
            discard(encoder, &missing, may_be_in_slots);
            if let [only] = &missing[..] { only.record.annotate(error) } else { error }
        })?;

        if let Some(event) = event.clone().filter(|_| !missing.is_empty()) {
            state.last_batch_number += 1;
            let (number, queue) = (state.last_batch_number, encoder.queue_id());
            for instance in &missing {
                if instance.record.is_constant {
                    let constant = device.constants.get_or_insert(instance.record);
                    constant.lock().set_instance(instance.address, (event.clone(), queue));
                }
                device.table.insert(
                    instance.record,
                    instance.address,
                    instance.block,
                    Some(number),
                );
            }
            let indices: SmallVec<_, _> =
                missing.iter().map(|instance| instance.record.index).collect();
            state.set_live(indices.iter().copied(), true);
            state.pending.push(event, InitBatch { number, queue, indices });
        }
        Ok((addresses, event))
    }

    /// Stores the addresses of the instances that exist, and orders the encoder after those.
    fn find_missing<'r>(
        &self,
        encoder: &mut CommandEncoder<'_>,
        state: &mut DeviceState,
        records: &'r [Arc<GlobalRecord>],
        addresses: &mut [u64],
    ) -> Result<Vec<PendingInstance<'r>>> {
        let device = &self.devices[encoder.device()];
        let (mut missing_indices, mut batch_numbers) =
            (SmallVec::<_, 4>::new(), SmallVec::<_, 4>::new());
        for (index, record) in records.iter().enumerate() {
            record.check_usable()?;
            match device.table.find(record) {
                Some((instance, number)) => {
                    addresses[index] = instance.address;
                    batch_numbers
                        .extend(number.filter(|number| batch_numbers.last() != Some(number)));
                }
                None => missing_indices.push(index),
            }
        }
        batch_numbers.sort_unstable();
        batch_numbers.dedup();
        let mut has_completed = false;
        for (event, batch) in
            batch_numbers.into_iter().filter_map(|number| state.find_batch(number))
        {
            has_completed |= event.is_complete(encoder.driver())?;
            encoder.wait_for_queue(batch.queue, event)?;
        }
        if has_completed {
            device.release_seen_complete(state);
        }
        let mut missing = Vec::with_capacity(missing_indices.len());
        if !missing_indices.is_empty() {
            self.declarations.start_instances(
                missing_indices.iter().map(|&index| &*records[index]),
                |record, initial| {
                    missing.push(PendingInstance::new(
                        record,
                        missing_indices[missing.len()],
                        initial,
                    ));
                },
            )?;
        }
        Ok(missing)
    }

    /// Returns the event of an instance's initialisation, unless that is complete.
    pub fn get_init_event(
        &self,
        driver: ActiveDriver<'_>,
        device: usize,
        record: &GlobalRecord,
    ) -> Result<Option<PooledEvent>> {
        let device = &self.devices[device];
        let state = &mut *device.state.lock();
        let number = device.table.find(record).and_then(|(_, number)| number);
        match number.and_then(|number| state.find_batch(number)) {
            Some((event, _)) if !event.is_complete(driver)? => return Ok(Some(event.clone())),
            Some(_) => device.release_seen_complete(state),
            None => {}
        }
        Ok(None)
    }

    /// Marks instances ready, and releases their events, if those are complete or, without `driver`,
    /// have been seen complete.
    pub fn release_completed(&self, driver: Option<ActiveDriver<'_>>, device: usize) -> Result<()> {
        let device = &self.devices[device];
        let state = &mut *device.state.lock();
        device.release_seen_complete(state);
        driver.map_or(Ok(()), |driver| {
            state.pending.poll_all(driver, |batch| device.mark_ready(batch))?;
            device.constants.release_completed(driver)
        })
    }

    /// Adds an entry for a module's variable.
    pub fn insert_variable(
        &self,
        device: usize,
        record: &GlobalRecord,
        address: u64,
    ) -> Result<Instance<'_>> {
        let DeviceInstances { table, state, .. } = &self.devices[device];
        let _state = state.lock();
        if record.is_removed() {
            return Err(error!(Unloaded, "its image has been unloaded"));
        }
        Ok(table.insert(record, address, 0, None))
    }

    /// Returns the globals that have an allocated instance on the device.
    pub fn list_live(&self, device: usize) -> Vec<Arc<GlobalRecord>> {
        let state = self.devices[device].state.lock();
        let list_bits = |(&word, &bits): (&u32, &u64)| {
            (0..64).filter(move |bit| bits >> bit & 1 == 1).map(move |bit| 64 * word + bit)
        };
        self.declarations
            .get_records(&state.live_indices.iter().flat_map(list_bits).collect::<Vec<_>>())
    }

    /// Removes the instances that exist on a device, retires their memory, and tells whether there
    /// was any. `invalidate` then runs before another instance can be created.
    pub fn remove(
        &self,
        memory: &MemoryPool,
        device: usize,
        records: &[Arc<GlobalRecord>],
        invalidate: impl FnOnce(),
    ) -> bool {
        let DeviceInstances { table, constants, state } = &self.devices[device];
        let (mut state, mut ranges) = (state.lock(), Vec::new());
        let removed_indices = records.iter().filter_map(|record| {
            if record.is_constant {
                constants.remove_instance(record);
            }
            let Instance { address, block, .. } =
                table.remove(record).filter(|_| !record.image_scope)?;
            let (len, placement) = (record.footprint() as u64, record.placement());
            ranges.push(AllocatedRange { address, len, device: device as u16, placement, block });
            Some(record.index)
        });
        state.set_live(removed_indices, false);
        let has_removed = !ranges.is_empty();
        if has_removed {
            invalidate();
        }
        memory.retired.retire_ranges(ranges);
        has_removed
    }

    /// Forgets the instances of a context that accepts no more calls.
    pub fn clear(&self) {
        for device in &self.devices {
            *device.state.lock() = DeviceState::default();
            device.constants.clear();
        }
    }
}

/// Releases the memory of instances whose creation has failed.
#[cold]
fn discard(
    encoder: &mut CommandEncoder<'_>,
    instances: &[PendingInstance<'_>],
    may_be_in_slots: bool,
) {
    let (device, memory) = (encoder.device(), &encoder.queues().memory);
    let allocated = instances.iter().filter(|instance| instance.block != 0);
    let ranges: Vec<_> = allocated.map(|instance| instance.get_range(device)).collect();
    let has_ended = !encoder.has_unsubmitted_work() || encoder.wait_after_error().is_ok();
    if has_ended && !may_be_in_slots && encoder.driver().health.check().is_ok() {
        // SAFETY: the instances were never published, and their work has ended.
        unsafe { memory.devices[device].free_ranges(&ranges) };
    } else {
        memory.retired.retire_ranges(ranges);
    }
}
