//! The operations that need modules, on CUDA.

use device_global::Manifest;
use device_global::backend::RawModule;

use crate::cases::Scene;
use crate::support::driver::{self, Module, OneByOne, Slots, Stream};
use crate::support::{AnyResult, Dice, Times, in_turns, on_threads, time};

/// One module of a case: its share of the globals, and its text.
struct Part(std::ops::Range<usize>, String);

impl Scene<'_> {
    fn parts(&self, slots: Slots, images: usize) -> Vec<Part> {
        let part = |image: usize| {
            let range =
                image * self.globals.len() / images..(image + 1) * self.globals.len() / images;
            let declarations = slots.declare(
                self.globals[range.clone()].iter().map(|global| (&*global.name, global.size())),
            );
            Part(range, declarations + ".visible .entry run(.param .u64 unused) { ret; }\n")
        };
        (0..images).map(part).collect()
    }

    /// From loaded modules until each has run its first kernel.
    pub fn first_launch(&self) -> AnyResult<Times> {
        let (queue, stream) = (&self.queues[0].0, Stream(self.raw_queue(0)));
        // One form for both, since the driver compiles each module; it is the slower one for us.
        let parts = self.parts(Slots::Listed, self.case.images);
        let modules =
            parts.iter().map(|part| Module::load(&part.1)).collect::<AnyResult<Vec<_>>>()?;
        let kernels =
            modules.iter().map(|module| module.function(c"run")).collect::<AnyResult<Vec<_>>>()?;
        let launch_all = |launch: &mut dyn FnMut(&Part, &Module, usize) -> AnyResult| {
            let elapsed = time(1, || {
                parts
                    .iter()
                    .zip(&modules)
                    .zip(&kernels)
                    .try_for_each(|((part, module), &kernel)| launch(part, module, kernel))?;
                stream.synchronize()
            })?;
            self.verify(|global| {
                let module = &modules[parts.partition_point(|part| part.0.end <= global)];
                driver::read_word(module.symbol(&self.globals[global].symbol)?)
            })?;
            AnyResult::Ok(elapsed)
        };
        let ours = || {
            let mut images = Vec::with_capacity(parts.len());
            let elapsed = launch_all(&mut |part, module, kernel| {
                let manifest = self.globals[part.0.clone()]
                    .iter()
                    .fold(Manifest::new(), |manifest, global| {
                        manifest.slot(&*global.name, &*global.name, global.size())
                    });
                // SAFETY: the image is unloaded below, before the module is dropped.
                let image = unsafe { self.context.adopt(RawModule(module.0), &manifest) }?;
                image.prepare(queue).map(|_prepared| stream.launch(kernel, 0))??;
                images.push(image);
                Ok(())
            })?;
            images.iter().try_for_each(|image| image.unload())?;
            Ok(self.context.remove_associated_resources().map(|()| elapsed)?)
        };
        let plain = || {
            let mut made = OneByOne::default();
            let elapsed = launch_all(&mut |part, module, kernel| {
                part.0.clone().try_for_each(|global| {
                    made.add(stream, module, &self.globals[global].symbol, &self.initial[global])
                })?;
                stream.launch(kernel, 0)
            })?;
            made.free().map(|()| elapsed)
        };
        in_turns(self.rounds(), ours, plain)
    }

    /// Beside look-ups in one module that holds up to 2,000 of the globals.
    pub fn resolve(&self) -> AnyResult<Times> {
        const CALLS: usize = 2000;
        let part = self.parts(Slots::Listed, self.globals.len().div_ceil(2000)).swap_remove(0);
        let module = Module::load(&part.1)?;
        self.context.make_ready()?;
        let run = |among: usize, find: &(dyn Fn(usize) -> AnyResult<u64> + Sync)| {
            let elapsed = on_threads(self.case.threads, |thread| {
                let mut dice = Dice(thread as u64);
                self.driver.bind()?;
                (0..CALLS)
                    .try_for_each(|_| find(dice.below(among)).map(|address| assert_ne!(address, 0)))
            })?;
            Ok(elapsed / CALLS as f64)
        };
        let ours = || run(self.globals.len(), &|global| self.our_address(global));
        let times = in_turns(5, ours, || {
            run(part.0.end, &|global| module.symbol(&self.globals[global].symbol))
        })?;
        self.verify(|global| self.our_address(global)).map(|()| times)
    }
}
