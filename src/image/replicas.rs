//! Adds an image's replicas to their constants, and takes them away.

use std::sync::Arc;

use super::loaded::LoadedImage;
use crate::backend::driver::ActiveDriver;
use crate::error::Result;
use crate::instance::{InstanceSet, SharedConstant};
use crate::memory::NativeModule;
use crate::queue::{CommandEncoder, QueueSet};
use crate::sync::Mutex;

/// The constants, each with its device, whose value keeps an unloaded image's module.
#[derive(Default)]
pub(crate) struct UnloadedPrimaries(Mutex<Vec<(usize, SharedConstant)>>);

impl LoadedImage {
    pub fn has_replicas(&self) -> bool {
        !self.bindings[0].replicas.is_empty()
    }

    /// Tells whether a graph, or a call in progress, holds an application's module with replicas.
    pub fn is_borrowed_by_graph(&self) -> bool {
        let is_shared = |module: &Arc<NativeModule>| Arc::strong_count(module) > 1;
        self.has_replicas()
            && self.ownership.is_borrowed()
            && self.module.lock().as_ref().is_some_and(is_shared)
    }

    fn list_constants(&self, instances: &InstanceSet) -> Vec<(usize, SharedConstant)> {
        let mut constants = Vec::new();
        for (device, binding) in self.bindings.iter().enumerate() {
            let records = binding.replicas.iter().map(|&(index, _)| &self.records[index as usize]);
            let found = records.filter_map(|record| instances.get_constants(device).get(record));
            constants.extend(found.map(|constant| (device, constant)));
        }
        constants
    }

    /// Has every later write reach the image's replicas, and blocks until they have the value.
    pub fn add_replicas(
        &self,
        (driver, queues): (ActiveDriver<'_>, &QueueSet),
        instances: &InstanceSet,
    ) -> Result<()> {
        let module = self.get_module()?;
        for (device, binding) in self.bindings.iter().enumerate() {
            let encoder = &mut CommandEncoder::auxiliary(driver, queues, device)?;
            for &(index, address) in &binding.replicas {
                let (record, lifetime) =
                    (&self.records[index as usize], self.ownership.get_lifetime());
                let added = instances.with_stable_constant(device, record, |constant| {
                    constant.add_replica(encoder, address, (&module, lifetime))
                });
                added.map_err(|error| record.annotate(error))?;
            }
            encoder.wait_unless_complete()?;
        }
        for (_, constant) in self.list_constants(instances) {
            constant.lock().set_active(&module, true);
        }
        Ok(())
    }

    /// Blocks until the writes of its constants so far have ended.
    #[cfg(feature = "capi")]
    pub fn wait_for_replicas(
        &self,
        driver: ActiveDriver<'_>,
        instances: &InstanceSet,
    ) -> Result<()> {
        let constants = self.list_constants(instances);
        constants.iter().try_for_each(|(_, constant)| wait_for_last_write(driver, constant))
    }
}

fn wait_for_last_write(driver: ActiveDriver<'_>, constant: &SharedConstant) -> Result<()> {
    let event = constant.lock().get_last_write();
    event.map_or(Ok(()), |event| event.wait(driver))
}

impl UnloadedPrimaries {
    /// Deactivates the replicas of an image that is being removed. It makes no driver call.
    pub(super) fn deactivate(
        &self,
        instances: &InstanceSet,
        image: &LoadedImage,
        module: &Arc<NativeModule>,
    ) {
        let mut constants = image.list_constants(instances);
        constants.retain(|(_, constant)| {
            let mut constant = constant.lock();
            let was_listed = constant.has_unloaded_primary();
            constant.set_active(module, false);
            !was_listed && constant.has_unloaded_primary()
        });
        self.0.lock().append(&mut constants);
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// Moves the values to their instances, which retires the modules. The caller is reclaiming.
    pub fn release(&self, driver: ActiveDriver<'_>, queues: &QueueSet) -> Result<()> {
        let mut constants = std::mem::take(&mut *self.0.lock());
        let has_primary =
            |(_, constant): &(usize, SharedConstant)| constant.lock().has_unloaded_primary();
        constants.retain(has_primary);
        let result = constants.iter().try_for_each(|(device, constant)| {
            // With no lock held, so that other threads do not wait for the device.
            wait_for_last_write(driver, constant)?;
            let encoder = &mut CommandEncoder::auxiliary(driver, queues, *device)?;
            constant.lock().release_unloaded_primary(encoder)
        });
        constants.retain(has_primary);
        self.0.lock().append(&mut constants);
        result
    }
}
