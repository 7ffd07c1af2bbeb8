//! All that is known under one unique id.

use std::sync::Arc;

use super::binary::Binary;
use super::object::{Hints, Object, unknown_offset_error};
use super::properties::Shape;
use crate::error::{error, run_all};
use crate::{AnyGlobal, Declaration, Global, Registry, Result};

#[derive(Default)]
pub(super) struct Entry {
    pub shape: Option<Shape>,
    pub hints: Hints,
    /// Oldest first. A program and its plugin may each have one.
    pub objects: Vec<AddedObject>,
    /// The images of registered libraries that list it.
    pub binaries: Vec<Arc<Binary>>,
    /// An image that the caller loads lists it.
    pub has_unmanaged_image: bool,
}

pub(super) struct AddedObject {
    pub object: Object,
    pub add_count: usize,
    pub declared: Option<Declared>,
    /// Holds the value of an image-scope global that no image has.
    pub substitute: Option<Global>,
}

pub(super) struct Declared {
    pub global: Global,
    /// Where the initial value starts in the object.
    offset: usize,
    /// Its final initial value has been compared with the oldest object's.
    is_verified: bool,
}

impl AddedObject {
    pub fn new(object: Object) -> Self {
        Self { object, add_count: 0, declared: None, substitute: None }
    }

    /// Makes the registry stop reading the object, which is about to become invalid.
    pub fn detach(&self, registry: &Registry) -> Result<()> {
        let Some(Declared { global, .. }) = &self.declared else { return Ok(()) };
        registry.declarations().detach_initial_value(global.target().record()?, self.object.0)
    }
}

impl Entry {
    pub fn find_object(&mut self, object: Object) -> Option<&mut AddedObject> {
        self.objects.iter_mut().find(|added| added.object == object)
    }

    pub fn has_undeclared_object(&self) -> bool {
        self.objects.iter().any(|added| added.declared.is_none())
    }

    /// Whether a symbol's size could still be what declares an object.
    pub fn needs_size(&self, shape: Shape) -> bool {
        self.shape == Some(shape)
            && !shape.image_scope
            && self.hints.object_size.is_none()
            && (self.objects.is_empty() || self.has_undeclared_object())
    }

    pub fn set_shape(&mut self, shape: Shape) -> Result<()> {
        if let Some(known) = self.shape.filter(|known| *known != shape) {
            if !self.objects.is_empty() || !self.binaries.is_empty() {
                return Err(error!(Mismatch, "it is known as {known}, and now as {shape}"));
            }
            self.hints = Hints::default();
        }
        self.shape = Some(shape);
        Ok(())
    }

    pub fn set_alignment(&mut self, alignment: Option<usize>) -> Result<()> {
        match (self.hints.alignment, alignment) {
            (_, Some(new)) if !new.is_power_of_two() => {
                Err(error!(InvalidArgument, "the alignment {new} is not a power of two"))
            }
            (Some(old), Some(new)) if old != new => {
                Err(error!(Mismatch, "its alignment was stated as {old}, and now as {new}"))
            }
            (old, new) => {
                self.hints.alignment = new.or(old);
                Ok(())
            }
        }
    }

    /// Compares an initial value with the oldest object's. Unless `is_final`, zeros may be a value
    /// whose dynamic initialiser has yet to run.
    fn compare_with_oldest(&self, (object, offset): (Object, usize), is_final: bool) -> Result<()> {
        let oldest = self.objects.iter().find_map(|it| Some((it.object, it.declared.as_ref()?)));
        let (Some((oldest, declared)), Some(Shape { size, image_scope: false })) =
            (oldest.filter(|(oldest, _)| *oldest != object), self.shape)
        else {
            return Ok(());
        };
        // SAFETY: the promise of `Globals::add`.
        let values = unsafe { [oldest.bytes(declared.offset, size), object.bytes(offset, size)] };
        let may_be_pending = |value: &&[u8]| !is_final && value.iter().all(|&byte| byte == 0);
        if values[0] != values[1] && !values.iter().any(may_be_pending) {
            return Err(error!(Mismatch, "two objects of this id have different initial values"));
        }
        Ok(())
    }

    /// Registers the objects whose initial value can now be located.
    pub fn declare(&mut self, registry: &Registry, id: &str) -> Result<()> {
        let (Some(shape), count) = (self.shape, self.objects.len()) else { return Ok(()) };
        let declare = |index: usize| {
            let AddedObject { object, declared: None, .. } = self.objects[index] else {
                return Ok(());
            };
            // SAFETY: the promise of `Globals::add`.
            let offset = unsafe { object.find_value_offset(shape, self.hints) }?;
            let Some(offset) = offset else { return Ok(()) };
            self.compare_with_oldest((object, offset), false)?;
            let declaration =
                Declaration::new(id, shape.size).host_address(object.0 as *const u8).shared();
            let global = registry.register(match shape.image_scope {
                true => declaration.image_scope(),
                // SAFETY: the object is unregistered or detached before it becomes invalid.
                false => unsafe { declaration.initial_at_first_use(object.0 + offset) },
            })?;
            self.objects[index].declared = Some(Declared { global, offset, is_verified: false });
            Ok(())
        };
        run_all((0..count).map(declare)).map_err(|error| error.for_global(id))
    }

    /// Returns the global of an object whose dynamic initialiser has run.
    pub fn get_global(&mut self, registry: &Registry, id: &str, object: Object) -> Result<Global> {
        let declared = self.declare(registry, id);
        let index = self.objects.iter().position(|added| added.object == object);
        let Some((index, Some(&Declared { offset, is_verified, .. }))) =
            index.map(|index| (index, self.objects[index].declared.as_ref()))
        else {
            return declared.and(Err(match self.shape {
                None => error!(Undeclared, "no image lists it, so its type must be stated"),
                Some(_) => unknown_offset_error(),
            }));
        };
        if !is_verified {
            self.compare_with_oldest((object, offset), true)?;
        }
        let declared = self.objects[index].declared.as_mut().expect("it was found above");
        declared.is_verified = true;
        Ok(declared.global.clone())
    }

    /// Returns an allocated global in place of an image-scope one that no image has.
    pub fn get_substitute(
        &mut self,
        registry: &Registry,
        id: &str,
        (object, size): (Object, usize),
    ) -> Result<Global> {
        let added = self.find_object(object).expect("the caller has found the object");
        if let Some(global) = &added.substitute {
            return Ok(global.clone());
        }
        // SAFETY: the promise of `Globals::add`. An image-scope object is its constant value alone.
        let initial = unsafe { object.bytes(0, size) };
        let declaration = Declaration::new(&format!("{id}.unlisted"), size).initial(initial);
        Ok(added.substitute.insert(registry.register(declaration.shared())?).clone())
    }

    /// Returns an image of `target` that lists the global. For an image-scope global, that is the
    /// one whose kernels use it.
    pub fn select_binary(&self, id: &str, target: &str) -> Result<Option<&Arc<Binary>>> {
        let mut listing =
            self.binaries.iter().filter(|binary| binary.target().to_bytes() == target.as_bytes());
        if !self.shape.is_some_and(|shape| shape.image_scope) || listing.clone().nth(1).is_none() {
            return Ok(listing.next());
        }
        let mut user = None;
        for binary in listing.clone() {
            // SAFETY: an entry holds only the images of registered libraries.
            if unsafe { binary.may_use(id) }? && user.replace(binary).is_some() {
                return Err(error!(
                    Ambiguous,
                    "it has image scope, but kernels of several images may use it; \
                     compile with -fsycl-device-code-split=off"
                ));
            }
        }
        Ok(user.or(listing.next()))
    }
}
