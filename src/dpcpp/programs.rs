//! Builds a context's images when a kernel or a copy first needs them.

use std::ffi::c_void;
use std::sync::Arc;

use super::binary::Binary;
use super::built::{Builder, BuiltImage, BuiltImages};
use super::entry::Entry;
use super::globals::Globals;
use super::object::Object;
use super::properties::Shape;
use crate::error::{catch_panic, error};
use crate::sync::fork::{self, ParentOnly};
use crate::{Context, Global, Image, Registry, Result};

/// The `T` of a `device_global<T>`, which a SYCL runtime knows where it is asked for a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ValueType {
    /// `sizeof(T)`.
    pub size: usize,
    /// `alignof(T)`, if it is known.
    pub alignment: Option<usize>,
    /// The global has the property `device_image_scope`.
    pub image_scope: bool,
}

/// One context's images of the [registered libraries](Globals::register_library). Each is built when
/// it is first needed, and unloaded when its library is unregistered or this value is dropped.
pub struct Programs {
    built: ParentOnly<Arc<BuiltImages>>,
    globals: Globals,
    context: Context,
    target: Box<str>,
}

impl std::fmt::Debug for Programs {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Programs").field("target", &self.target).finish_non_exhaustive()
    }
}

impl Drop for Programs {
    fn drop(&mut self) {
        if let Err(error) = fork::check().and_then(|()| self.built.unload_all()) {
            tracing::warn!(%error, "a DPC++ image could not be unloaded");
        }
    }
}

/// Where an object's value is.
enum Location {
    Allocated(Global),
    /// Allocated, once the size of this image's symbol tells where the initial value starts.
    Undeclared(Arc<Binary>),
    InImage(Arc<Binary>, Arc<str>),
}

impl Programs {
    /// `target` is DPC++'s name for the images that the context runs, such as `spir64` or `nvptx64`.
    /// A `builder` of `()` leaves the builds to the back end.
    pub fn new(
        globals: &Globals,
        context: &Context,
        target: &str,
        builder: impl Builder,
    ) -> Result<Self> {
        globals.check_context(context)?;
        let (slots, deferred) = Default::default();
        let built = Arc::new(BuiltImages { builder: Box::new(builder), slots, deferred });
        let programs = &mut globals.lock()?.programs;
        programs.retain(|other| other.strong_count() > 0);
        programs.push(Arc::downgrade(&built));
        let (globals, context) = (globals.clone(), context.clone());
        Ok(Self { built: ParentOnly::new(built), globals, context, target: target.into() })
    }

    /// Returns the image that has a kernel, and the binary that it was built from.
    pub fn find_kernel(&self, name: &str) -> Result<(Image, Arc<Binary>)> {
        let (state, target) = (self.globals.lock()?, &self.target);
        let mut binaries = state.kernels.get(name).into_iter().flatten();
        let binary = binaries.find(|binary| binary.target().to_bytes() == target.as_bytes());
        let binary =
            binary.ok_or_else(|| error!(NotFound, "no {target} image has kernel {name:?}"));
        let binary = binary?.clone();
        drop(state);
        Ok((self.get_or_build(&binary)?, binary))
    }

    /// Returns an object's global for copies in this context. It builds an image only for an
    /// image-scope global, or if nothing else tells where the initial value starts.
    ///
    /// `value_type` is needed for a global that no image lists, since no kernel uses it.
    ///
    /// # Safety
    /// `value_type` is true of the object.
    pub unsafe fn find(
        &self,
        object: *const c_void,
        value_type: Option<ValueType>,
    ) -> Result<Global> {
        let key = Object(object.addr());
        let locate = |entry: &mut Entry, registry: &Registry, id: &Arc<str>| {
            self.locate(entry, (registry, id), key, value_type)
        };
        let location = self.globals.lock()?.with_entry(key, locate)?;
        match location {
            Location::Allocated(global) => Ok(global),
            Location::InImage(binary, id) => self.get_or_build(&binary)?.variable(&id),
            Location::Undeclared(binary) => {
                let image = self.get_or_build(&binary)?;
                self.globals.read_symbol_sizes(&image, binary.properties())?;
                self.globals.find(object)
            }
        }
    }

    fn locate(
        &self,
        entry: &mut Entry,
        (registry, id): (&Registry, &Arc<str>),
        object: Object,
        value_type: Option<ValueType>,
    ) -> Result<Location> {
        if let Some(ValueType { size, alignment, image_scope }) = value_type {
            if size == 0 {
                return Err(error!(InvalidArgument, "the size of its type is 0"));
            }
            entry.set_shape(Shape { size, image_scope })?;
            entry.set_alignment(alignment)?;
        }
        let global = entry.get_global(registry, id, object);
        match (entry.shape, global) {
            (Some(Shape { size, image_scope: true }), Ok(global)) => {
                match entry.select_binary(id, &self.target)? {
                    Some(binary) => Ok(Location::InImage(binary.clone(), id.clone())),
                    None if entry.has_unmanaged_image => Ok(Location::Allocated(global)),
                    None => {
                        entry.get_substitute(registry, id, (object, size)).map(Location::Allocated)
                    }
                }
            }
            (Some(shape), Err(error)) if entry.needs_size(shape) => entry
                .select_binary(id, &self.target)?
                .cloned()
                .map(Location::Undeclared)
                .ok_or(error),
            (_, global) => global.map(Location::Allocated),
        }
    }

    fn get_or_build(&self, binary: &Arc<Binary>) -> Result<Image> {
        let slot = self.built.slots.lock().entry(binary.id).or_default().clone();
        let mut slot = slot.lock();
        if let Some(built) = &*slot {
            return Ok(built.image.clone());
        }
        self.verify_objects(binary)?;
        // SAFETY: the library was registered just now, and unregistering waits for the slot's lock.
        let code = unsafe { binary.read_code() }?;
        let image =
            catch_panic("a builder", || self.built.builder.build(&self.context, binary, &code))?;
        if !Arc::ptr_eq(image.context().state(), self.context.state()) {
            return Err(error!(WrongContext, "the builder returned an image of another context"));
        }
        *slot = Some(BuiltImage { module: image.raw()?, image: image.clone() });
        // An offset that stays open is reported by the copy or the launch that needs it.
        if let Err(error) = self.globals.read_symbol_sizes(&image, binary.properties()) {
            tracing::debug!(%error, "a DPC++ global is still undeclared");
        }
        Ok(image)
    }

    /// Fails if the binary's library is gone, or has an object whose initial value differs from
    /// that of another library's object of the same id.
    fn verify_objects(&self, binary: &Arc<Binary>) -> Result<()> {
        let state = &mut *self.globals.lock()?;
        let library = state.find_library(binary);
        let library =
            library.ok_or_else(|| error!(Unloaded, "its library has been unregistered"))?;
        let mapping = library.mapping.clone().unwrap_or_default();
        for listed in &binary.properties().globals {
            let Some(entry) = state.entries.get_mut(&*listed.id) else { continue };
            let own = entry.objects.iter().skip(1).find(|added| mapping.contains(&added.object.0));
            if let Some(object) = own.map(|added| added.object)
                && let Err(error) = entry.get_global(&state.registry, &listed.id, object)
                && error.kind() == crate::ErrorKind::Mismatch
            {
                return Err(error.for_global(&listed.id));
            }
        }
        Ok(())
    }
}
