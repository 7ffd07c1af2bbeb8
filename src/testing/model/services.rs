//! Steps for teardown hooks and library handles.

use super::expected::refusals;
use super::state::{Log, Seen, Services};
use super::world::{Flow, Stop, World, ensure};
use super::{At, Via};
use crate::backend::RawQueue;
use crate::{Context, ErrorKind, HandleKind, Queue, Result};

const MAX_HANDLES: usize = 2;

impl HandleKind for Log {
    /// The device, and the queue that it is bound to.
    type Handle = (usize, Option<RawQueue>);

    fn create(&self, _: &Context, device: usize) -> Result<Self::Handle> {
        self.0.lock().created += 1;
        Ok((device, None))
    }

    fn set_queue(&self, handle: &mut Self::Handle, queue: &Queue) -> Result<()> {
        handle.1 = Some(queue.raw());
        Ok(())
    }

    fn destroy(&self, _: Self::Handle) -> Result<()> {
        self.0.lock().destroyed += 1;
        Ok(())
    }
}

impl Services {
    pub fn handles_needed(&self) -> usize {
        self.peaks.iter().sum()
    }

    /// Checks that hooks ran once, last first, and read `probe`, and that the handles are gone.
    pub fn check_ended(&self, probe: Vec<u8>, may_have_failed: bool) -> Flow {
        let Seen { hooks, created, destroyed, .. } = &*self.log.0.lock();
        let ran: Vec<_> = hooks.iter().map(|hook| hook.0).collect();
        let expected: Vec<_> = self.hooks.iter().rev().map(|hook| hook.0).collect();
        ensure!(ran == expected, "the hooks {ran:?} ran, not {expected:?}");
        for (_, read) in hooks {
            let is_right = read.as_ref().map_or(may_have_failed, |read| *read == probe);
            ensure!(is_right, "a hook read {read:?}, not {probe:?}");
        }
        let needed = self.handles_needed();
        ensure!(
            (*created, *destroyed) == (needed, needed),
            "{needed} handles were needed, {created} made and {destroyed} destroyed"
        );
        Ok(())
    }

    pub fn check_forgotten(&self) -> Flow {
        let seen = self.log.0.lock();
        ensure!(seen.hooks.len() + seen.destroyed == 0, "callbacks ran in a context that is lost");
        Ok(())
    }
}

impl World<'_> {
    pub fn add_hook(&mut self, index: usize) -> Flow {
        self.attachment(index)?;
        let (number, attached) = (self.next_unique_id(), self.attached(index));
        let id = self.call(&attached.gone, || {
            let log = attached.services.log.clone();
            attached.context.on_teardown(move |context| {
                let probe = log.0.lock().probe.clone();
                let read = probe.map_or(Ok(Vec::new()), |(global, device)| {
                    global.read_vec(&context.create_queue(device)?)
                });
                log.0.lock().hooks.push((number, read.clone()));
                read.map(drop)
            })
        })?;
        self.attachment(index)?.services.hooks.push((number, id));
        Ok(())
    }

    pub fn remove_hook(&mut self, index: usize, choice: usize) -> Flow {
        let attached = self.attachment(index)?;
        let index = choice.checked_rem(attached.services.hooks.len()).ok_or(Stop::Refused)?;
        let (_, id) = attached.services.hooks.remove(index);
        let answers = [attached.context.remove_hook(id)?, attached.context.remove_hook(id)?];
        ensure!(answers == [attached.gone.is_empty(), false], "removing twice gave {answers:?}");
        Ok(())
    }

    /// Chooses an instance for the hooks to read, and gives its value.
    pub fn set_probe(&mut self, index: usize) -> Flow<Vec<u8>> {
        let Some(&(device, id, instance)) = self.readable(index).first() else {
            return Ok(Vec::new());
        };
        let name = self.expected.globals[id].name;
        let global = self.global(index, name, Via::Name)?.global;
        self.attached(index).services.log.0.lock().probe = Some((global, device));
        Ok(self.expected.instances[instance].value.clone())
    }

    pub fn lease(&mut self, at: At, count: usize) -> Flow {
        let site = self.site(at)?;
        let attached = self.attachment(site.context)?;
        if attached.gone.is_empty() {
            let peak = &mut attached.services.peaks[site.device];
            *peak = count.clamp(*peak, MAX_HANDLES);
        }
        let attached = self.attached(site.context);
        let cache = self.call(&attached.gone, || {
            attached.context.handle_cache(attached.services.log.clone(), MAX_HANDLES)
        })?;
        let mut leases = Vec::new();
        for held in 0..count {
            let refused = refusals([(held == MAX_HANDLES, ErrorKind::Exhausted)]);
            let mut lease = self.call(&refused, || cache.lease(&site.queue))?;
            let handle = self.call(&[], || lease.run(|handle| *handle))?;
            ensure!(handle == (site.device, Some(site.queue.raw())), "a lease has {handle:?}");
            leases.push(lease);
        }
        Ok(())
    }
}
