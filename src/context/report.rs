//! What a context holds.

use std::fmt;

use super::attachments::list_attachments;
use super::state::ContextState;
use crate::placement::Placement;
use crate::registry::Declarations;

/// What one context holds at one moment. It prints as a table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The kind of back end.
    pub backend: &'static str,
    /// The live instances, by name and then device. Image-scope globals are not listed.
    pub instances: Vec<InstanceReport>,
    /// Allocations that hold instances and temporary buffers.
    pub blocks: usize,
    /// The bytes of those allocations.
    pub block_bytes: usize,
    /// Pinned host memory for staging copies.
    pub staging_bytes: usize,
    /// Modules that are loaded, or that a graph still holds.
    pub modules: usize,
    /// Events that the library or the user holds.
    pub events_in_use: usize,
    /// Events waiting in the pool.
    pub events_pooled: usize,
    /// Queues lent from the pool.
    pub queues_in_use: usize,
    /// Queues waiting in the pool.
    pub queues_pooled: usize,
    /// Library handles ever created.
    pub handles_created: usize,
    /// Library handles destroyed.
    pub handles_destroyed: usize,
}

/// One global on one device.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct InstanceReport {
    /// The global's name.
    pub name: String,
    /// The device's index in the context.
    pub device: usize,
    /// The instance's address.
    pub address: u64,
    /// The global's size.
    pub bytes: usize,
    /// The kind of memory.
    pub placement: Placement,
}

impl Report {
    /// Tells whether the context holds nothing at all, as after teardown.
    pub fn is_empty(&self) -> bool {
        let &Self { backend, handles_created, .. } = self;
        *self
            == Self {
                backend,
                handles_created,
                handles_destroyed: handles_created,
                ..Self::default()
            }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes: usize = self.instances.iter().map(|instance| instance.bytes).sum();
        writeln!(f, "{} context", self.backend)?;
        writeln!(f, "  globals: {} ({bytes} bytes)", self.instances.len())?;
        for InstanceReport { name, device, bytes, placement, .. } in &self.instances {
            writeln!(f, "    {name:?} on device {device}: {bytes} bytes, {placement:?}")?;
        }
        writeln!(
            f,
            "  blocks:  {} ({} bytes), staging {} bytes",
            self.blocks, self.block_bytes, self.staging_bytes
        )?;
        writeln!(f, "  modules: {}", self.modules)?;
        writeln!(f, "  events:  {} in use, {} pooled", self.events_in_use, self.events_pooled)?;
        writeln!(f, "  queues:  {} in use, {} pooled", self.queues_in_use, self.queues_pooled)?;
        write!(f, "  handles: {} made, {} destroyed", self.handles_created, self.handles_destroyed)
    }
}

/// It makes no driver call.
pub(crate) fn create_report(state: &ContextState) -> Report {
    let (memory, mut report) =
        (&state.queues.memory, Report { backend: state.driver.info.name, ..Report::default() });
    for (device, blocks) in memory.devices.iter().enumerate() {
        report.instances.extend(state.instances.list_live(device).iter().filter_map(|record| {
            let address = state.instances.find(device, record)?.address;
            let (name, bytes, placement) =
                (record.name.to_string(), record.size, record.placement());
            Some(InstanceReport { name, device, address, bytes, placement })
        }));
        let (count, bytes) = blocks.count_blocks();
        report.blocks += count;
        report.block_bytes += bytes;
    }
    report.instances.sort();
    (report.staging_bytes, report.modules) = (memory.staging.count_bytes(), memory.count_modules());
    (report.events_in_use, report.events_pooled) = state.queues.events.count_events();
    (report.queues_in_use, report.queues_pooled) = state.queues.pool.count_queues();
    for (created, destroyed) in state.services.list().iter().map(|service| service.count_handles())
    {
        report.handles_created += created;
        report.handles_destroyed += destroyed;
    }
    report
}

pub(crate) fn list_reports(declarations: &Declarations) -> Vec<Report> {
    let attached =
        list_attachments(|state| std::ptr::eq(&*state.instances.declarations, declarations));
    attached.iter().map(|state| create_report(state)).collect()
}
