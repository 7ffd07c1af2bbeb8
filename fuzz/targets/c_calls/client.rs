//! The client's handles, and the calls that make and end them.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use device_global::capi::cache::*;
use device_global::capi::context::*;
use device_global::capi::embedder::dg_backend_attach;
use device_global::capi::handles::*;
use device_global::capi::host::*;
use device_global::capi::image::*;
use device_global::capi::launch::{dg_image_kernel, dg_kernel_native};
use device_global::capi::queue::*;
use device_global::capi::registry::*;
use device_global::capi::release::*;

use crate::backend::{self, CALLS_UNTIL_FAILURE, MODULE_BYTES};
use crate::callbacks::{self, HANDLES, HOOKS};
use crate::input::{Handles, Input, NAMES, succeeds};

/// PTX with a slot of 8 bytes for `a`.
const CODE: &str = ".version 8.0 .const .u64 a_dg_slot[2] = {0, 0xD602000000000008};";
/// A host queue is a thread.
const MAX_QUEUES: usize = 12;

#[derive(Default)]
pub struct Client {
    registries: Handles<dg_registry>,
    contexts: Handles<dg_context>,
    caches: Handles<dg_cache>,
    pub globals: Handles<dg_global>,
    pub queues: Handles<dg_queue>,
    pub events: Handles<dg_event>,
    pub images: Handles<dg_image>,
    pub kernels: Handles<dg_kernel>,
    leases: Vec<(*mut dg_cache, dg_lease)>,
    hooks: Vec<u64>,
    /// A handle of every context on the table, which must be torn down. A host context may just end.
    on_table: Handles<dg_context>,
    may_forget_handles: bool,
}

impl Client {
    /// Makes one of everything, which chance takes too long to do.
    pub unsafe fn set_up(&mut self, input: &Input) {
        let (usual, size) = (&Input::new(&[]), input.size());
        let registry = self.registry(usual);
        for name in &NAMES[..2] {
            let declaration = dg_declaration { name: name.as_ptr(), size, ..std::mem::zeroed() };
            self.globals.make(usual, |global| dg_register(registry, &declaration, global));
        }
        for _ in 0..=input.below(2) {
            self.attach(input);
            let context = self.contexts.pick(usual);
            self.queues.make(usual, |queue| dg_queue_create(context, 0, queue));
        }
        let (context, name) = (self.contexts.pick(usual), NAMES[0].as_ptr());
        let global = dg_host_global { name, size, module_value: null() };
        let kernel = dg_host_kernel { name, body: Some(callbacks::kernel), user: null_mut() };
        self.images.make(usual, |image| dg_host_load(context, &global, 1, &kernel, 1, image));
        self.kernels.make(usual, |kernel| dg_image_kernel(self.images.pick(usual), name, kernel));
    }

    pub unsafe fn call(&mut self, input: &Input) {
        match input.below(16) {
            0 | 1 => self.registry_call(input),
            2 => self.attach(input),
            3..=5 => self.context_call(input),
            6 | 7 => self.image_call(input),
            8 => self.cache_call(input),
            9 => self.release(input),
            10 => self.ask(input),
            11 => CALLS_UNTIL_FAILURE.set(input.below(12)),
            _ => self.queue_call(input),
        }
    }

    unsafe fn registry(&mut self, input: &Input) -> *mut dg_registry {
        if self.registries.0.is_empty() || input.rarely() {
            self.registries.make(input, |registry| dg_registry_create(registry));
        }
        self.registries.pick(input)
    }

    unsafe fn registry_call(&mut self, input: &Input) {
        let (registry, globals) = (self.registry(input), &mut self.globals);
        match input.below(6) {
            0 => _ = succeeds(dg_unregister(registry, globals.pick(input))),
            1 => _ = globals.make(input, |global| dg_registry_find(registry, input.name(), global)),
            2 => {
                _ = globals
                    .make(input, |global| dg_registry_find_address(registry, input.key(), global))
            }
            _ => {
                let (name, size) = (input.name(), input.size());
                let declaration = dg_declaration {
                    struct_size: 0,
                    name,
                    size,
                    initial: input.optional_buffer(size),
                    host_address: input.key(),
                    alignment: [0, 64, 4096, input.size()][input.below(4)],
                    placement: input.flags(3),
                    access: input.flags(1),
                    flags: input.flags(4),
                };
                globals.make(input, |global| {
                    dg_register(registry, input.or_null(&declaration), global)
                });
            }
        }
    }

    unsafe fn attach(&mut self, input: &Input) {
        let registry = self.registry(input);
        if input.below(2) == 0 {
            let devices = input.number(3).wrapping_add(1);
            let made =
                self.contexts.make(input, |context| dg_host_attach(registry, devices, context));
            self.may_forget_handles |= made.is_some();
        } else {
            let table = backend::table(input);
            let attach = |context| dg_backend_attach(registry, input.or_null(&table), context);
            if let Some(context) = self.on_table.make(input, attach) {
                self.contexts.make(input, |clone| dg_context_clone(context, clone));
            }
        }
    }

    unsafe fn context_call(&mut self, input: &Input) {
        let context = self.contexts.pick(input);
        let work = (!input.rarely()).then_some(callbacks::work as _);
        match input.below(16) {
            0 => {
                _ = self
                    .globals
                    .make(input, |global| dg_context_find(context, input.name(), global))
            }
            1 => _ = succeeds(dg_context_scope(context, work, null_mut())),
            2 => _ = succeeds(dg_context_reserve_queues(context, input.number(3), input.number(3))),
            3 => _ = succeeds(dg_context_reserve_events(context, input.number(9))),
            4 => _ = succeeds(dg_context_make_ready(context)),
            5 => {
                _ = succeeds(dg_global_remove_associated_resources(
                    context,
                    self.globals.pick(input),
                ))
            }
            6 => {
                // The removal has waited for all work, as forgetting requires. The table's memory
                // would be the client's to free.
                let ends_with_its_memory = self.on_table.0.is_empty();
                if succeeds(dg_context_remove_associated_resources(context))
                    && ends_with_its_memory
                    && input.rarely()
                {
                    succeeds(dg_context_forget(context));
                }
            }
            7 => {
                let (hook, user) = (
                    work.and(Some(callbacks::hook as _)),
                    HOOKS.with_borrow_mut(callbacks::new_token),
                );
                let add =
                    |id| dg_context_on_teardown(context, hook, Some(callbacks::cleanup), user, id);
                self.hooks.extend(input.output(0, add));
            }
            8 => {
                let id = self.hooks.get(input.below(4)).copied().unwrap_or(u64::MAX);
                input.output(false, |removed| dg_context_remove_hook(context, id, removed));
            }
            9 => _ = succeeds(dg_context_teardown(context)),
            _ if self.queues.0.len() >= MAX_QUEUES => {}
            10 => {
                let (context, native) = (self.on_table.pick(input), input.buffer(1));
                let (device, flags) = (input.number(2), input.flags(2));
                if !native.is_null() {
                    self.queues
                        .make(input, |queue| dg_queue_adopt(context, native, device, flags, queue));
                }
            }
            _ => {
                _ = self
                    .queues
                    .make(input, |queue| dg_queue_create(context, input.number(2), queue))
            }
        }
    }

    unsafe fn image_call(&mut self, input: &Input) {
        let image = self.images.pick(input);
        match input.below(8) {
            0 => _ = succeeds(dg_image_unload(image)),
            1 => {
                _ = self
                    .globals
                    .make(input, |global| dg_image_variable(image, input.name(), global))
            }
            2 | 3 => {
                _ = self.kernels.make(input, |kernel| dg_image_kernel(image, input.name(), kernel))
            }
            4 | 5 => self.load_host_module(input),
            _ => self.load_code(input),
        }
    }

    unsafe fn load_host_module(&mut self, input: &Input) {
        let context = self.contexts.pick(input);
        let globals = input.list(|| {
            let (name, size) = (input.name(), input.size());
            dg_host_global { name, size, module_value: input.optional_buffer(size) }
        });
        let kernels = input.list(|| dg_host_kernel {
            name: input.name(),
            body: (!input.rarely()).then_some(callbacks::kernel),
            user: std::ptr::without_provenance_mut(input.rarely().into()),
        });
        let (first_global, first_kernel) =
            (input.or_null(globals.as_ptr()), input.or_null(kernels.as_ptr()));
        self.images.make(input, |image| {
            dg_host_load(context, first_global, globals.len(), first_kernel, kernels.len(), image)
        });
    }

    unsafe fn load_code(&mut self, input: &Input) {
        let globals = input.list(|| dg_image_global {
            name: input.name(),
            symbol: if input.below(4) == 3 { input.name() } else { null() },
            size: input.size(),
            kind: input.flags(3),
        });
        let code = || -> (*const c_void, usize) {
            (
                input.or_null(CODE.as_ptr()).cast(),
                CODE.len() - input.below(2) * input.below(CODE.len()),
            )
        };
        let ((code, size), (listed_code, code_size)) =
            (code(), if input.below(4) == 3 { code() } else { (null(), 0) });
        let manifest = dg_manifest {
            struct_size: 0,
            globals: input.or_null(globals.as_ptr()),
            count: globals.len(),
            code: listed_code,
            code_size,
            flags: input.flags(2),
        };
        let (manifest, module) = (input.or_null(&manifest), input.optional_buffer(MODULE_BYTES));
        self.images.make(input, |image| match module.is_null() {
            true => dg_image_load(self.contexts.pick(input), code, size, manifest, image),
            false => dg_image_adopt(self.on_table.pick(input), module, manifest, image),
        });
    }

    unsafe fn cache_call(&mut self, input: &Input) {
        let (cache, position) = (self.caches.pick(input), input.below(4));
        match input.below(5) {
            0 => {
                let kind = dg_handle_kind {
                    struct_size: 0,
                    user: null_mut(),
                    create: (!input.rarely()).then_some(callbacks::create),
                    set_queue: (!input.rarely()).then_some(callbacks::set_queue),
                    destroy: (!input.rarely()).then_some(callbacks::destroy),
                };
                let (context, kind) = (self.contexts.pick(input), input.or_null(&kind));
                self.caches.make(input, |cache| {
                    dg_context_cache(context, input.key(), kind, input.number(4), cache)
                });
            }
            1 | 2 => {
                let mut lease = std::mem::zeroed();
                succeeds(dg_cache_lease(
                    cache,
                    self.queues.pick(input),
                    0,
                    input.or_null(&raw mut lease),
                ));
                self.leases.push((cache, lease));
            }
            action => {
                let lease = self.leases.iter_mut().rev().nth(position);
                let lease = lease.map_or(null_mut(), |(_, lease)| lease);
                match action {
                    3 => _ = succeeds(dg_lease_run(lease, Some(callbacks::work), null_mut())),
                    _ => dg_lease_release(lease),
                }
            }
        }
    }

    unsafe fn ask(&mut self, input: &Input) {
        let (context, event) = (self.contexts.pick(input), self.events.pick(input));
        let native = |call: &dyn Fn(*mut *mut c_void) -> _| _ = input.output(null_mut(), call);
        match input.below(9) {
            0 => _ = succeeds(dg_event_wait(event)),
            1 => _ = input.output(false, |complete| dg_event_is_complete(event, complete)),
            2 => native(&|out| dg_event_native(event, out)),
            3 => native(&|out| dg_queue_native(self.queues.pick(input), out)),
            4 => native(&|out| dg_image_native(self.images.pick(input), out)),
            5 => native(&|out| dg_kernel_native(self.kernels.pick(input), out)),
            6 => _ = input.output(0, |count| dg_context_device_count(context, count)),
            7 => {
                let (global, mut name) = (self.globals.pick(input), null());
                if let Some(len) = input.output(0, |len| dg_global_name(global, &mut name, len)) {
                    str::from_utf8(std::slice::from_raw_parts(name.cast(), len)).unwrap();
                }
            }
            _ => {
                let capacity = input.size();
                let text = input.buffer(capacity).cast();
                input.output(0, |len| dg_context_report_text(context, text, capacity, len));
            }
        }
    }

    unsafe fn release(&mut self, input: &Input) {
        match input.below(8) {
            0 => dg_registry_release(self.registries.take(input)),
            1 => dg_context_release(self.contexts.take(input)),
            2 => dg_global_release(self.globals.take(input)),
            3 => dg_queue_release(self.queues.take(input)),
            4 => dg_event_release(self.events.take(input)),
            5 => dg_image_release(self.images.take(input)),
            6 => dg_kernel_release(self.kernels.take(input)),
            _ => {
                let cache = self.caches.take(input);
                let leases = self.leases.iter_mut().filter(|(of, _)| *of == cache);
                leases.for_each(|(_, lease)| dg_lease_release(lease));
                dg_cache_release(cache);
            }
        }
    }

    pub unsafe fn finish(mut self) {
        CALLS_UNTIL_FAILURE.set(0);
        self.queues.release_all(dg_queue_release);
        self.leases.iter_mut().for_each(|(_, lease)| dg_lease_release(lease));
        for &context in self.contexts.0.iter().chain(&self.on_table.0) {
            // It fails after a fault or a failing hook, and releases everything all the same.
            succeeds(dg_context_teardown(context));
            let mut report: dg_report = std::mem::zeroed();
            assert!(succeeds(dg_context_report(context, &mut report)));
            let events = report.events_in_use + report.events_pooled;
            let queues = report.queues_in_use + report.queues_pooled;
            assert_eq!([report.instances, report.blocks, report.modules, events, queues], [0; 5]);
        }
        self.caches.release_all(dg_cache_release);
        self.globals.release_all(dg_global_release);
        self.events.release_all(dg_event_release);
        self.images.release_all(dg_image_release);
        self.kernels.release_all(dg_kernel_release);
        self.contexts.release_all(dg_context_release);
        self.on_table.release_all(dg_context_release);
        self.registries.release_all(dg_registry_release);

        // Contexts that ended without teardown are forgotten at the next attach.
        let mut last = null_mut();
        assert!(succeeds(dg_host_attach(dg_registry_default(), 1, &mut last)));
        assert!(succeeds(dg_context_teardown(last)));
        dg_context_release(last);
        assert!(HOOKS.take().is_empty(), "a hook has had no cleanup");
        assert!(HANDLES.take().is_empty() || self.may_forget_handles, "a handle is left");
    }
}
