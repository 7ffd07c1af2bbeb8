//! Finds the bytes of globals on a queue's device.

use std::sync::Arc;

use smallvec::SmallVec;

use super::target::{Span, TargetKind};
use crate::error::{Result, error};
use crate::image::ImageSet;
use crate::instance::{HazardTracker, Instance};
use crate::memory::{DeviceSlice, KeepAlive, Retainer};
use crate::queue::{CommandEncoder, QueueState};
use crate::registry::Storage;

/// What a transfer borrows from its context.
#[derive(Clone, Copy)]
pub(crate) struct TransferScope<'a> {
    pub queue: &'a QueueState,
    pub images: &'a ImageSet,
}

/// For each span of a batch, its bytes on the device and its instance's hazards.
pub(crate) struct Located<'a, 'g, const INLINE: usize = 8> {
    pub slices: SmallVec<DeviceSlice<'g>, INLINE>,
    pub hazards: SmallVec<&'a HazardTracker, INLINE>,
}

impl<'a> TransferScope<'a> {
    /// Returns the bytes of `span` in its instance or, for a constant, in the replica to read.
    #[inline(always)]
    fn slice_instance<'g>(
        self,
        encoder: &mut CommandEncoder<'g>,
        instance: Instance<'_>,
        span: &Span<'_>,
    ) -> Result<DeviceSlice<'g>> {
        // SAFETY: every caller has found the instance for this span, during this call.
        let mut whole = unsafe { instance.as_slice(encoder.driver(), span.record) };
        if span.record.is_constant
            && let Some(constant) =
                self.images.instances.get_constants(encoder.device()).get(span.record)
        {
            whole = constant.lock().locate(encoder)?.unwrap_or(whole);
        }
        Ok(whole.slice(span.offset, span.len))
    }

    /// Passes `enqueue` all that a write of `span` must reach: the `located` bytes, or a constant's
    /// replicas.
    #[inline(always)]
    pub fn write_targets<'g>(
        self,
        encoder: &mut CommandEncoder<'g>,
        (span, located): (Span<'_>, DeviceSlice<'g>),
        enqueue: impl FnOnce(&mut CommandEncoder<'g>, &[DeviceSlice<'g>]) -> Result<()>,
    ) -> Result<()> {
        if span.record.is_constant
            && let Some(constant) =
                self.images.instances.get_constants(encoder.device()).get(span.record)
        {
            return constant.lock().write(encoder, span.offset..span.offset + span.len, enqueue);
        }
        enqueue(encoder, &[located])
    }

    /// Creates what is missing, and orders the encoder after every initialisation. During a capture,
    /// the graph retains the memory.
    #[inline(always)]
    pub fn locate<'g, 's, const INLINE: usize>(
        self,
        encoder: &mut CommandEncoder<'g>,
        spans: impl ExactSizeIterator<Item = Span<'s>> + Clone,
        located: &mut Located<'a, 'g, INLINE>,
    ) -> Result<()> {
        located.slices.reserve(spans.len());
        located.hazards.reserve(spans.len());
        let (instances, device) = (&*self.images.instances, encoder.device());
        for span in spans.clone().take(if encoder.is_capturing() { 0 } else { usize::MAX }) {
            let Some(instance) = instances.find_ready(device, span.record) else { break };
            located.slices.push(self.slice_instance(encoder, instance, &span)?);
            located.hazards.push(instance.hazards);
        }
        if located.slices.len() < spans.len() {
            let spans: Vec<_> = spans.collect();
            let instances = self.find_or_create(encoder, &spans)?;
            located.slices = instances
                .iter()
                .zip(&spans)
                .map(|(&instance, span)| self.slice_instance(encoder, instance, span))
                .collect::<Result<_>>()?;
            located.hazards = instances.iter().map(|instance| instance.hazards).collect();
        }
        Ok(())
    }

    /// Like `locate`, for one span.
    #[inline(always)]
    pub fn locate_one<'g>(
        self,
        encoder: &mut CommandEncoder<'g>,
        span: Span<'_>,
    ) -> Result<(DeviceSlice<'g>, &'a HazardTracker)> {
        let instance = match self.images.instances.find_ready(encoder.device(), span.record) {
            Some(instance) if !encoder.is_capturing() => instance,
            _ => self.find_or_create(encoder, &[span])?[0],
        };
        Ok((self.slice_instance(encoder, instance, &span)?, instance.hazards))
    }

    /// Returns the address of an initialised instance, and what keeps its memory alive. It may block.
    pub fn retain_instance(
        self,
        encoder: &mut CommandEncoder<'_>,
        span: Span<'_>,
    ) -> Result<(u64, KeepAlive)> {
        if span.record.image_scope {
            return self
                .locate_variable(encoder, &span)
                .map(|(instance, module)| (instance.address, module));
        }
        let address = match self.images.instances.find_ready(encoder.device(), span.record) {
            Some(instance) => instance.address,
            None => encoder
                .run_on_auxiliary_queue(|encoder| self.locate_one(encoder, span))?
                .0
                .address(),
        };
        let memory = &encoder.queues().memory.devices[encoder.device()];
        Ok((address, Arc::new(memory.retain(Retainer::View, vec![address]))))
    }

    fn locate_variable(
        self,
        encoder: &mut CommandEncoder<'_>,
        span: &Span<'_>,
    ) -> Result<(Instance<'a>, KeepAlive)> {
        let variable = match &span.target.0 {
            TargetKind::Variable(handle)
                if Arc::ptr_eq(&handle.instances, &self.images.instances) =>
            {
                handle.variable.clone()
            }
            TargetKind::Variable(_) => {
                return Err(error!(WrongContext, "its image belongs to another context"));
            }
            _ => {
                span.record.check_usable()?;
                let variable = self.images.find_variable(encoder.driver(), &span.record.name)?;
                span.record.check_layout("the image", variable.record.size, Storage::Module)?;
                variable
            }
        };
        let (instance, module) = variable.locate(&self.images.instances, encoder)?;
        Ok((instance, module))
    }

    #[cold]
    fn find_or_create(
        self,
        encoder: &mut CommandEncoder<'_>,
        spans: &[Span<'_>],
    ) -> Result<SmallVec<Instance<'a>, 2>> {
        let (instances, device) = (&*self.images.instances, encoder.device());
        let records = spans.iter().map(|span| span.record);
        let unready = records
            .filter(|record| !record.image_scope && instances.find_ready(device, record).is_none());
        let mut unready: SmallVec<_, 4> = unready.cloned().collect();
        'retry: loop {
            unready.sort_unstable_by_key(|record| record.id);
            unready.dedup_by_key(|record| record.id);
            let create = |encoder: &mut CommandEncoder<'_>| {
                Ok(instances.create_missing_instances(encoder, &unready, None)?.0)
            };
            let addresses = match unready.is_empty() {
                true => Vec::new(),
                // An initialisation must run once, not at every replay.
                false if encoder.is_capturing() => encoder.run_on_auxiliary_queue(create)?,
                false => create(encoder)?,
            };
            let mut found = SmallVec::with_capacity(spans.len());
            for span in spans {
                if span.record.image_scope {
                    found.push(
                        self.locate_variable(encoder, span)
                            .map_err(|error| span.record.annotate(error))?
                            .0,
                    );
                    continue;
                }
                // Only the instance that the encoder was ordered after will do.
                let ordered = unready
                    .binary_search_by_key(&span.record.id, |record| record.id)
                    .map(|index| addresses[index]);
                let find_pending = || {
                    instances
                        .find(device, span.record)
                        .filter(|instance| ordered == Ok(instance.address))
                };
                let Some(instance) =
                    instances.find_ready(device, span.record).or_else(find_pending)
                else {
                    // Another thread has just removed it.
                    unready.push(span.record.clone());
                    continue 'retry;
                };
                found.push(instance);
            }
            let allocated =
                found.iter().filter(|instance| instance.block != 0 && encoder.is_capturing());
            let addresses: Vec<_> = allocated.map(|instance| instance.address).collect();
            if !addresses.is_empty() {
                let memory = &encoder.queues().memory.devices[device];
                encoder.retain(Arc::new(memory.retain(Retainer::Graph, addresses)), 0)?;
            }
            return Ok(found);
        }
    }
}

impl<const INLINE: usize> Default for Located<'_, '_, INLINE> {
    #[inline(always)]
    fn default() -> Self {
        Self { slices: SmallVec::new(), hazards: SmallVec::new() }
    }
}
