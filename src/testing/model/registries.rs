//! Steps that declare globals and find them.

use super::expected::{GlobalId, refusals};
use super::model_inputs::{NAMES, REGISTRY_OF};
use super::state::{Handle, Site};
use super::world::{Flow, Spent, Stop, World, ensure, unless_refused};
use super::{At, Name, Options, Via};
use crate::ErrorKind::*;
use crate::{Global, Placement, Result};

impl Handle {
    pub fn found(global: Global, id: GlobalId) -> Self {
        Self { global, id, registration: None }
    }
}

impl World<'_> {
    pub fn register(&mut self, context: usize, name: Name, options: Options) -> Flow<Handle> {
        if name.is_variable() || (name == Name::Gain && options.placement != Placement::Device) {
            return Err(Stop::Refused);
        }
        let registry = REGISTRY_OF[context];
        let refusals = self.expected.refusals_of_register(registry, name, &options);
        let global =
            self.call(&refusals, || self.registries[registry].register(options.declaration(name)))?;
        let (id, registration) = self.expected.register(registry, name, options);
        let handle = Handle { global, id, registration: Some(registration) };
        self.handles.insert((registry, name), handle.clone());
        Ok(handle)
    }

    /// Declares a global that a step needs, with an initial value unless its name starts as zeros.
    pub fn declare(&mut self, context: usize, name: Name, size: usize) -> Flow<Handle> {
        let initial = if [Name::Flag, Name::Line].contains(&name) { 0 } else { 100 + name as u8 };
        let longer = size != name.size();
        self.register(
            context,
            name,
            Options { initial, longer, host_address: 1, ..Options::default() },
        )
    }

    /// Gets a handle of a global that is not a variable.
    pub fn global(&mut self, context: usize, name: Name, via: Via) -> Flow<Handle> {
        let registry = REGISTRY_OF[context];
        let found = self.expected.find(registry, name);
        match (via, self.handles.get(&(registry, name)), found) {
            (Via::OtherRegistry, ..) => self.global(2 - 2 * registry, name, Via::Handle),
            (Via::Handle, Some(handle), _) => {
                if !self.expected.globals[handle.id].is_alive {
                    self.spent.push(Spent::Handle(registry, name));
                }
                Ok(handle.clone())
            }
            (Via::Handle, None, None) => self.declare(context, name, name.size()),
            (Via::HostAddress, ..) => {
                let registrations = found.map(|id| &self.expected.globals[id].registrations[..]);
                let holder = registrations.unwrap_or_default().iter().find(|each| each.1 == 1);
                let global = self.call(&refusals([(holder.is_none(), NotFound)]), || {
                    self.registries[registry].find_by_address(name.host_address(1))
                })?;
                let registration = holder.map(|holder| holder.0);
                Ok(Handle { global, id: found.ok_or(Stop::Refused)?, registration })
            }
            (Via::Handle | Via::Name, ..) => {
                let global = self.call(&refusals([(found.is_none(), NotFound)]), || {
                    self.registries[registry].find(name.text())
                })?;
                Ok(Handle::found(global, found.ok_or(Stop::Refused)?))
            }
        }
    }

    /// Gets a handle of a global or a variable.
    pub fn handle(&mut self, site: &Site, name: Name, via: Via) -> Flow<Handle> {
        if !name.is_variable() {
            return self.global(site.context, name, via);
        }
        if via != Via::Name {
            let holder = name.holders().nth(usize::from(via == Via::HostAddress));
            let (number, symbol) = holder.ok_or(Stop::Refused)?;
            let image = self.image(site.context, number)?;
            let global = self.call(&self.refusals_of_image(&image), || {
                image.programmed.image.variable(name.text())
            })?;
            return Ok(Handle::found(global, image.symbols[symbol]));
        }
        let attached = self.attached(site.context);
        let loaded = |(number, symbol): (usize, usize)| {
            let image = attached.images[number].as_ref().filter(|image| image.is_loaded)?;
            Some(image.symbols[symbol])
        };
        let ids: Vec<_> = name.holders().filter_map(loaded).collect();
        let mut refused = refusals([(ids.is_empty(), NotFound), (ids.len() > 1, Ambiguous)]);
        refused.extend(&attached.gone);
        // Where a manifest lists the variable, the name is found and only its use is refused.
        let find = || -> Result<_> {
            let global = attached.context.find(name.text())?;
            if ids.len() != 1 {
                global.address(&site.queue)?;
            }
            Ok(global)
        };
        Ok(Handle::found(self.call(&refused, find)?, ids[0]))
    }

    pub fn unregister(&mut self, context: usize, name: Name, via: Via) -> Flow {
        if name.is_variable() {
            return Err(Stop::Refused);
        }
        let handle = self.global(context, name, via)?;
        self.unregister_handle(REGISTRY_OF[context], &handle)
    }

    fn unregister_handle(&mut self, registry: usize, handle: &Handle) -> Flow {
        let mut refused = self.expected.refusals_of_unregister(handle.id, handle.registration);
        refused.extend(
            (self.expected.globals[handle.id].registry != registry).then_some(WrongContext),
        );
        let mut is_retry = false;
        self.call(&refused, || match self.registries[registry].unregister(&handle.global) {
            // The global had left the registry, and only the freeing failed.
            Err(error) if is_retry && error.kind() == Unregistered => Ok(()),
            result => {
                is_retry = true;
                result
            }
        })?;
        self.expected.unregister(handle.id, handle.registration);
        Ok(())
    }

    pub fn address(&mut self, at: At, name: Name, via: Via) -> Flow {
        let site = self.site(at)?;
        let Handle { global, id, .. } = self.handle(&site, name, via)?;
        let (queue, mut refused) = (&site.queue, self.refusals_of_use(site.context, id));
        refused.extend((name == Name::Gain).then_some(InvalidArgument));
        let address = self.call(&refused, || match via {
            Via::Name => queue.resolve(name.text()),
            _ if name.is_variable() => global.address(queue),
            Via::HostAddress => queue.resolve_host_address(name.host_address(1)),
            _ => global.get_or_allocate(queue),
        })?;
        Ok(self.expected.learn_address((site.context, site.device, id), address)?)
    }

    /// Makes an instance, and gives its address; 0 for a constant.
    pub fn touch(&mut self, site: &Site, handle: &Handle) -> Flow<u64> {
        let refused = self.refusals_of_use(site.context, handle.id);
        if self.expected.globals[handle.id].name == Name::Gain {
            self.call(&refused, || site.queue.exclusive(&[&handle.global], || Ok(())))?;
            self.expected.instance(site.context, site.device, handle.id);
            return Ok(0);
        }
        let address = self.call(&refused, || handle.global.address(&site.queue))?;
        self.expected.learn_address((site.context, site.device, handle.id), address)?;
        Ok(address)
    }

    pub fn init_event(&mut self, at: At, name: Name, wait: bool) -> Flow {
        let site = self.site(at)?;
        let Handle { global, id, .. } = self.handle(&site, name, Via::Handle)?;
        let is_alive = self.expected.globals[id].is_alive;
        let mut refused = refusals([(!is_alive, Unregistered), (name.is_variable(), ImageScope)]);
        refused.extend(&self.attached(site.context).gone);
        let Some(event) = self.call(&refused, || global.init_event(&site.queue))? else {
            return Ok(());
        };
        let exists = self.expected.live.contains_key(&(site.context, site.device, id));
        ensure!(exists, "{name:?} has an init event but no instance");
        if wait {
            self.call(&[], || event.wait())?;
            let again = self.call(&[], || global.init_event(&site.queue))?;
            ensure!(again.is_none(), "{name:?} keeps an init event that is complete");
        }
        self.attachment(site.context)?.events.push(event);
        Ok(())
    }

    /// With every context torn down, undoes all registrations and checks that nothing is left.
    pub fn empty_registries(&mut self) -> Flow {
        for (context, registry) in [(0, 0), (2, 1)] {
            for (name, ..) in NAMES {
                while let Some(handle) = unless_refused(self.global(context, name, Via::Name))? {
                    self.unregister_handle(registry, &handle)?;
                }
            }
            let reports = self.registries[registry].reports()?;
            ensure!(reports.is_empty(), "contexts are still attached: {reports:?}");
        }
        Ok(())
    }
}
