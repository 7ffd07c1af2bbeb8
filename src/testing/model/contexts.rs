//! Steps that start, inspect and end contexts.

use std::collections::VecDeque;

use super::expected::{Global, refusals};
use super::model_inputs::{CONTEXTS, NATIVE_OF, PROGRAMS, REGISTRY_OF};
use super::state::{Attachment, Services, Site};
use super::world::{Flow, Spent, Stop, World, ensure, unless_refused};
use super::{At, Name, Via};
use crate::Context;
use crate::ErrorKind::{self, *};
use crate::testing::{Adapted, Audit, Native};

impl World<'_> {
    pub fn native(&self, context: usize) -> &dyn Native {
        self.natives[NATIVE_OF[context]].as_deref().expect("the context has been attached")
    }

    pub fn attached(&self, context: usize) -> &Attachment {
        self.contexts[context].as_ref().expect("the context has been attached")
    }

    /// Finds or makes an attachment. One that has ended serves this one step.
    pub fn attachment(&mut self, context: usize) -> Flow<&mut Attachment> {
        match &self.contexts[context] {
            None => self.attach(context, 0)?,
            Some(ended) if !ended.gone.is_empty() => self.spent.push(Spent::Context(context)),
            Some(_) => {}
        }
        self.contexts[context].as_mut().ok_or(Stop::Refused)
    }

    pub fn is_open(&self, context: usize) -> bool {
        self.contexts[context].as_ref().is_some_and(|attachment| attachment.gone.is_empty())
    }

    fn attach_with(&self, index: usize, audit: &Audit, pooled: usize) -> Flow<Context> {
        self.call(&[], || {
            (self.native(index).builder()?)
                .wrap(|backend| Adapted::new(backend, audit.clone()))
                .wrap(|backend| Adapted::new(backend, self.faults.clone()))
                .wrap(|backend| Adapted::new(backend, self.call_limit.clone()))
                .registry(&self.registries[REGISTRY_OF[index]])
                .queues(pooled)
                .events(pooled)
                .attach()
        })
    }

    pub fn attach(&mut self, index: usize, pooled: usize) -> Flow {
        self.retire(index);
        if self.natives[NATIVE_OF[index]].is_none() {
            self.natives[NATIVE_OF[index]] = Some(self.platform.native(self.devices)?);
        }
        let audit = Audit::new();
        let context = self.attach_with(index, &audit, pooled % 4)?;
        match &mut self.contexts[index] {
            Some(open) => open.context = context,
            vacant => {
                *vacant = Some(Attachment {
                    index,
                    gone: Vec::new(),
                    reads: VecDeque::new(),
                    events: Vec::new(),
                    images: Default::default(),
                    queues: Default::default(),
                    services: Services::default(),
                    context,
                    audit,
                });
            }
        }
        Ok(())
    }

    /// Drops the handles of an attachment that has ended, but for one to check it by at the end.
    pub fn retire(&mut self, context: usize) {
        if let Some(mut ended) = self.contexts[context].take_if(|each| !each.gone.is_empty()) {
            (ended.images, ended.queues, ended.events, ended.reads) = Default::default();
            self.retired.extend((!ended.gone.contains(&ContextLost)).then_some(ended));
        }
    }

    pub fn drop_handles(&mut self, index: usize) -> Flow {
        if !self.is_open(index) {
            return Err(Stop::Refused);
        }
        self.drain(index)?;
        (0..PROGRAMS).for_each(|program| self.replace_image(index, program, None));
        let Attachment { services, audit, .. } =
            self.contexts[index].take().ok_or(Stop::Refused)?;
        self.attach(index, 0)?;
        let again = self.attachment(index)?;
        (again.services, again.audit) = (services, audit);
        Ok(())
    }

    pub fn teardown(&mut self, index: usize, by_guard: bool) -> Flow {
        let context = self.attachment(index)?.context.clone();
        if !self.is_open(index) {
            return self.refuse_teardown_of_lost(index);
        }
        let probe = self.set_probe(index)?;
        if by_guard {
            drop(context.teardown_on_drop());
        }
        if !by_guard || self.faults.has_failed() {
            self.call(&[], || context.teardown())?;
        }
        self.attached(index).services.check_ended(probe, self.faults.has_failed())?;
        self.end(index, vec![TornDown]);
        if self.graphs[index].is_none() { check_released(self.attached(index)) } else { Ok(()) }
    }

    fn refuse_teardown_of_lost(&self, index: usize) -> Flow {
        let Attachment { context, gone, .. } = self.attached(index);
        let refused = if gone.contains(&ContextLost) { &[ContextLost][..] } else { &[] };
        self.call(refused, || context.teardown())
    }

    /// Records the end of an attachment.
    fn end(&mut self, index: usize, gone: Vec<ErrorKind>) {
        (0..PROGRAMS).for_each(|program| self.record_unload(index, program));
        for global in &mut self.expected.globals {
            global.retaining_contexts.retain(|&context| context != index);
        }
        self.expected.remove_unused_globals();
        self.expected.remove_instances(|context, _, _| context == index);
        self.forget_uses(index);
        self.contexts[index].iter_mut().for_each(|ended| ended.gone.clone_from(&gone));
    }

    /// Finishes the teardowns that graphs outlived, and checks that nothing is left of them.
    pub fn check_retired(&mut self, is_included: impl Fn(usize) -> bool) -> Flow {
        for ended in self.retired.extract_if(.., |each| is_included(each.index)).collect::<Vec<_>>()
        {
            self.call(&[], || ended.context.teardown())?;
            check_released(&ended)?;
        }
        Ok(())
    }

    pub fn reset(&mut self, index: usize) -> Flow {
        self.attachment(index)?;
        self.spent.clear();
        let shares_native = |other: usize| NATIVE_OF[other] == NATIVE_OF[index];
        for context in 0..CONTEXTS {
            self.retire(context);
            if shares_native(context) {
                self.graphs[context] = None;
            } else if self.is_open(context) {
                // It may be copying from the context that ends.
                self.drain(context)?;
            }
        }
        self.check_retired(shares_native)?;
        // SAFETY: the model runs on one thread.
        match unsafe { self.native(index).reset() } {
            Err(error) if error.kind() == Unsupported => return Ok(()),
            result => result?,
        }
        for context in (0..CONTEXTS).filter(|&context| shares_native(context)) {
            if self.is_open(context) {
                // Another thread's attach may be closing it just now.
                self.end(context, vec![ContextLost, TornDown]);
                let Attachment { context: lost, gone, .. } = self.attached(context);
                unless_refused(self.call(gone, || lost.create_queue(0)))?;
                unless_refused(self.refuse_teardown_of_lost(context))?;
                self.attached(context).services.check_forgotten()?;
            }
        }
        self.natives[NATIVE_OF[index]] = Some(self.platform.native(self.devices)?);
        Ok(())
    }

    pub fn remove(&mut self, index: usize, only: Option<Name>) -> Flow {
        let context = self.attachment(index)?.context.clone();
        let only = only.map(|name| self.global(index, name, Via::Name)).transpose()?;
        let is_removed = |context, id, global: &Global| {
            context == index
                && !global.name.is_variable()
                && only.as_ref().is_none_or(|only| only.id == id)
        };
        let is_captured = self.expected.live.iter().any(|(&(context, _, id), instance)| {
            is_removed(context, id, &self.expected.globals[id])
                && self.graphs[index]
                    .as_ref()
                    .is_some_and(|graph| graph.instances.contains(instance))
        });
        let refused = [&self.attached(index).gone[..], &refusals([(is_captured, InUse)])].concat();
        self.call(&refused, || match &only {
            Some(handle) => handle.global.remove_associated_resources(&context),
            None => context.remove_associated_resources(),
        })?;
        self.expected.remove_instances(is_removed);
        Ok(())
    }

    /// Checks that memory follows what is live, once a call that may wait has run on idle queues.
    pub fn check_held_bytes(&mut self, index: usize) -> Flow {
        if !self.is_open(index)
            || self.graphs[index].is_some()
            || !self.attached(index).reads.is_empty()
        {
            return Ok(());
        }
        self.drain(index)?;
        self.attach(index, 0)?;
        let live = self.expected.live.iter().filter(|((context, ..), _)| *context == index);
        let sizes: Vec<_> =
            live.map(|(_, &instance)| self.expected.instances[instance].value.len()).collect();
        // A large instance has its own block. Others share blocks, which are at most this size.
        let (max_shared_bytes, max_alignment) = (2 << 20, crate::limits::MAX_ALIGNMENT);
        let report = self.attached(index).context.report()?;
        let large_count = |sizes: &mut dyn Iterator<Item = usize>| {
            sizes.filter(|&size| size > max_shared_bytes).count()
        };
        let allocations = self.attached(index).audit.allocations();
        let live_bytes: usize = sizes.iter().map(|size| size + 2 * max_alignment).sum();
        ensure!(
            report.block_bytes + report.staging_bytes <= live_bytes + (32 << 20),
            "{live_bytes} live bytes hold {report}"
        );
        let is_dedicated = |&&(_, len): &&(u64, usize)| !len.is_multiple_of(max_shared_bytes);
        let dedicated_count =
            large_count(&mut allocations.iter().filter(is_dedicated).map(|&(_, len)| len));
        let expected_count = large_count(&mut sizes.into_iter());
        ensure!(
            dedicated_count <= expected_count,
            "{expected_count} large instances hold {dedicated_count} blocks"
        );
        Ok(())
    }

    pub fn report(&mut self, index: usize) -> Flow {
        let context = self.attachment(index)?.context.clone();
        let report = self.call(&[], || context.report())?;
        let globals = &self.expected.globals;
        let live = self.expected.live.keys().copied();
        let mut keys: Vec<_> = live
            .filter(|&(context, _, id)| context == index && !globals[id].name.is_variable())
            .collect();
        keys.sort_by_key(|&(_, device, id)| (globals[id].name.text(), device));
        let describe = |&(_, device, id): &(usize, usize, usize)| {
            (globals[id].name.text(), device, globals[id].size, globals[id].options().placement)
        };
        let expected: Vec<_> = keys.iter().map(describe).collect();
        let listed = report.instances.iter();
        let listed: Vec<_> =
            listed.map(|each| (&*each.name, each.device, each.bytes, each.placement)).collect();
        ensure!(listed == expected, "the instances are {listed:?}, not {expected:?}");
        for (key, instance) in keys.into_iter().zip(&report.instances) {
            self.expected.learn_address(key, instance.address)?;
        }
        let Attachment { audit, gone, services, .. } = self.attached(index);
        if gone.is_empty() {
            let reported = (
                report.block_bytes + report.staging_bytes,
                report.events_in_use + report.events_pooled,
                report.handles_created,
            );
            let bytes = audit.allocations().iter().map(|&(_, len)| len).sum();
            let held = (bytes, audit.events(), services.handles_needed());
            ensure!(reported == held, "bytes, events and handles are {held:?}, not {reported:?}");
        }
        Ok(())
    }

    /// Gives a queue on each device.
    pub fn site_on(&mut self, context: usize, device: usize) -> Flow<Site> {
        self.site(At(context as u8, 2 * device as u8 + 1))
    }
}

fn check_released(ended: &Attachment) -> Flow {
    let (report, problems) = (ended.context.report()?, ended.audit.problems());
    ensure!(problems.is_empty(), "after teardown: {problems:?}");
    ensure!(report.is_empty(), "after teardown: {report:?}");
    Ok(())
}
