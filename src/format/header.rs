//! Recognises the variables that `device_global.cuh` emits for a global `NAME`.
//!
//! | variable | memory | holds |
//! |---|---|---|
//! | `NAME_dg_slot` | constant | nvcc: the value's address, then the descriptor |
//! | `NAME`, `NAME_dg_descriptor` | constant | NVRTC: the same two words |
//! | `NAME_dg_signature<...>` | constant | with `-rdc`: the descriptor, once for each distinct declaration |
//! | `NAME_dg_constant::NAME` | constant | a `DEVICE_CONSTANT`'s replica, beside `NAME_dg_descriptor` |
//! | `NAME_dg_initial` | global | the initialiser, if there is one |

use std::borrow::Cow;
use std::hash::{BuildHasher, Hash};

use hashbrown::{DefaultHashBuilder, HashMap, HashSet};

use super::symbol::{demangle, is_in_unnamed_namespace};
use super::variable::{Initialiser, Variable, Visitor};
use crate::error::{Error, Result, error};

pub(crate) const SLOT_SUFFIX: &str = "_dg_slot";
pub(crate) const DESCRIPTOR_SUFFIX: &str = "_dg_descriptor";
pub(crate) const INITIAL_SUFFIX: &str = "_dg_initial";
const REPLICA_INFIX: &str = "_dg_constant::";
const SIGNATURE_INFIX: &str = "_dg_signatureI";

/// What a slot holds while it is unbound. An access at any offset from it faults.
pub(crate) const UNBOUND_ADDRESS: u64 = 0xDEAD << 48;

/// How the 16-byte variables of earlier headers begin.
const OBSOLETE_MARKER: &[u8] = b"DEGLOBAL";

/// From the top: the format's version in 16 bits, 1 for a constant, the element's code in 6, and the
/// size in 41.
#[derive(Clone, Copy)]
pub(crate) struct Descriptor(pub u64);

impl Descriptor {
    const VERSION: u64 = 0xD602;

    #[cfg(feature = "testing")]
    pub fn untyped(size: usize) -> Self {
        Self(Self::VERSION << 48 | size as u64)
    }

    pub fn is_current(self) -> bool {
        self.0 >> 48 == Self::VERSION
    }

    /// Returns the global that this describes, with no initial value.
    #[inline]
    pub fn describe(self, name: Cow<'_, str>) -> ImageGlobal<'_> {
        let (size, element_code) = ((self.0 % (1 << 41)) as usize, (self.0 >> 41) as u8 % 64);
        ImageGlobal { name, size, element_code, is_constant: self.0 >> 47 & 1 == 1, initial: None }
    }
}

/// What an image declares.
#[derive(Clone, Debug, Default)]
pub(crate) struct Contents<'a> {
    pub globals: Vec<ImageGlobal<'a>>,
    pub symbols: Vec<SlotSymbol<'a>>,
    /// The index of each constant in `globals`, and the symbol of its replica.
    pub replicas: Vec<(u32, Cow<'a, str>)>,
    /// Globals whose variables must be read from the loaded module, if it has them.
    pub unresolved: Vec<Cow<'a, str>>,
    /// The source name and the symbol of each of the module's own variables.
    pub variables: Vec<(Cow<'a, str>, Cow<'a, str>)>,
}

#[derive(Clone, Debug, Hash, PartialEq)]
pub(crate) struct ImageGlobal<'a> {
    pub name: Cow<'a, str>,
    pub size: usize,
    /// The element's width in bytes, plus 16 for a float or 32 for a pointer; 0 if it is not compared.
    pub element_code: u8,
    pub is_constant: bool,
    /// Without its final zeros.
    pub initial: Option<Box<[u8]>>,
}

/// A variable that binding writes: a slot, a descriptor, or both in that order. Descriptors are
/// rewritten so that one copy can cover the slots on both sides.
#[derive(Clone, Debug)]
pub(crate) struct SlotSymbol<'a> {
    pub symbol: Cow<'a, str>,
    /// The slot's global, as an index into [`Contents::globals`].
    pub global_index: Option<u32>,
    pub descriptor: Option<std::num::NonZeroU64>,
    pub is_constant: bool,
    /// See [`Variable::offset`].
    pub offset: Option<u32>,
}

/// Whether a variable with this source name belongs to the header.
pub(crate) fn is_reserved_name(name: &str) -> bool {
    [SLOT_SUFFIX, DESCRIPTOR_SUFFIX, INITIAL_SUFFIX].iter().any(|suffix| name.ends_with(suffix))
        || name.contains("_dg_signature<")
        || name.contains(REPLICA_INFIX)
}

/// Returns the source name of the variable that is a constant's replica.
pub(crate) fn get_replica_name(name: &str) -> String {
    format!("{name}{REPLICA_INFIX}{}", name.rsplit(':').next().unwrap_or_default())
}

pub(crate) fn obsolete_header_error(name: &str) -> Error {
    error!(
        Unsupported,
        "the image was built with another version of device_global.cuh; recompile it"
    )
    .for_global(name)
}

pub(crate) fn unnamed_namespace_error(name: &str) -> Error {
    error!(
        Unsupported,
        "it is declared in an unnamed namespace, but a DEVICE_GLOBAL is shared by all modules; \
         name the namespace, or use a plain __device__ variable"
    )
    .for_global(name)
}

fn strip_suffix<'a>(name: &Cow<'a, str>, suffix: &str) -> Option<Cow<'a, str>> {
    match name {
        Cow::Borrowed(name) => name.strip_suffix(suffix).map(Cow::Borrowed),
        Cow::Owned(name) => name.strip_suffix(suffix).map(|name| name.to_owned().into()),
    }
}

/// Reads the last word of a variable of `size` bytes.
#[inline]
fn read_descriptor(variable: &Variable<'_>, size: usize, name: &str) -> Result<Descriptor> {
    let is_slot_shaped = variable.size == size && variable.is_constant;
    let descriptor = variable.read_last_word().map(Descriptor);
    descriptor
        .filter(|descriptor| descriptor.is_current() && is_slot_shaped)
        .ok_or_else(|| obsolete_header_error(name))
}

impl<'a> Contents<'a> {
    /// Classifies the variables that `read` visits.
    pub fn collect(read: impl FnOnce(Visitor<'a, '_>) -> Result<()>) -> Result<Self> {
        let (mut contents, mut others) = (Self::default(), Vec::new());
        let (mut signatures, mut separate_slots) = (HashSet::new(), HashMap::new());
        let is_separate_slot = |variable: &Variable<'_>| variable.is_constant && variable.size == 8;
        read(&mut |variable| {
            let symbol = variable.symbol;
            if symbol.starts_with("_Z")
                && let Some((prefix, _)) = symbol.split_once(SIGNATURE_INFIX)
            {
                if !signatures.insert(prefix) {
                    return Err(conflicting_declarations_error(symbol));
                }
                contents.add_symbol(&variable, None, Some(read_descriptor(&variable, 8, symbol)?));
                return Ok(());
            }
            let name = demangle(symbol);
            if let Some(name) = strip_suffix(&name, SLOT_SUFFIX) {
                let (index, descriptor) = contents.add_global(name, &variable, 16)?;
                contents.add_symbol(&variable, Some(index), Some(descriptor));
            } else if let Some(name) = strip_suffix(&name, DESCRIPTOR_SUFFIX) {
                let (index, descriptor) = contents.add_global(name.clone(), &variable, 8)?;
                // In PTX a descriptor follows its slot, which saves hashing the names.
                match others.pop_if(|(other, slot)| *other == name && is_separate_slot(slot)) {
                    Some((_, slot)) => contents.add_symbol(&slot, Some(index), None),
                    None => _ = separate_slots.insert(name, index),
                }
                contents.add_symbol(&variable, None, Some(descriptor));
            } else if !symbol.starts_with('$') {
                others.push((name, variable));
            }
            Ok(())
        })?;

        let mut initial_values = HashMap::new();
        for (name, variable) in others {
            if let Some(name) = strip_suffix(&name, INITIAL_SUFFIX) {
                initial_values.insert(name, variable);
            } else if let Some((name, _)) = name.split_once(REPLICA_INFIX)
                && let Some(index) = separate_slots.remove(name)
            {
                contents.replicas.push((index, variable.symbol.into()));
            } else if is_separate_slot(&variable)
                && let Some(index) = separate_slots.remove(&name)
            {
                contents.add_symbol(&variable, Some(index), None);
            } else if variable.size == 16
                && variable.evaluate().is_some_and(|bytes| bytes.starts_with(OBSOLETE_MARKER))
                && !variable.is_constant
            {
                return Err(obsolete_header_error(&name));
            } else if !matches!(variable.initialiser, Initialiser::Extern) {
                contents.variables.push((name, variable.symbol.into()));
            }
        }
        for global in &mut contents.globals {
            if let Some(variable) = initial_values.get(&global.name) {
                let initial = read_initial_value(variable, global);
                global.initial = Some(initial.map_err(|error| error.for_global(&global.name))?);
            }
        }
        Ok(contents)
    }

    #[inline]
    fn add_global(
        &mut self,
        name: Cow<'a, str>,
        variable: &Variable<'a>,
        variable_size: usize,
    ) -> Result<(u32, Descriptor)> {
        if is_in_unnamed_namespace(variable.symbol) {
            return Err(unnamed_namespace_error(&name));
        }
        let descriptor = read_descriptor(variable, variable_size, &name)?;
        self.globals.push(descriptor.describe(name));
        Ok((self.globals.len() as u32 - 1, descriptor))
    }

    #[inline]
    fn add_symbol(
        &mut self,
        variable: &Variable<'a>,
        global_index: Option<u32>,
        descriptor: Option<Descriptor>,
    ) {
        self.symbols.push(SlotSymbol {
            symbol: variable.symbol.into(),
            global_index,
            descriptor: descriptor.and_then(|descriptor| descriptor.0.try_into().ok()),
            is_constant: true,
            offset: variable.offset,
        });
    }

    /// Adds the globals of `other`, which is another part of the same module.
    pub fn append(&mut self, other: Contents<'_>) {
        let (first_index, mut other) = (self.globals.len() as u32, other.into_owned());
        for symbol in &mut other.symbols {
            symbol.global_index = symbol.global_index.map(|index| first_index + index);
        }
        let replicas = other.replicas.into_iter();
        self.replicas.extend(replicas.map(|(index, symbol)| (first_index + index, symbol)));
        self.globals.append(&mut other.globals);
        self.symbols.append(&mut other.symbols);
    }

    pub fn into_owned(self) -> Contents<'static> {
        let own = |text: Cow<'_, str>| Cow::Owned(text.into_owned());
        Contents {
            globals: (self.globals.into_iter())
                .map(|global| ImageGlobal { name: own(global.name), ..global })
                .collect(),
            symbols: (self.symbols.into_iter())
                .map(|slot| SlotSymbol { symbol: own(slot.symbol), ..slot })
                .collect(),
            replicas: self
                .replicas
                .into_iter()
                .map(|(index, symbol)| (index, own(symbol)))
                .collect(),
            unresolved: self.unresolved.into_iter().map(own).collect(),
            variables: (self.variables.into_iter())
                .map(|(name, symbol)| (own(name), own(symbol)))
                .collect(),
        }
    }

    /// Keeps what holds whether the driver loads this image or `other`.
    pub(super) fn merge_alternative(&mut self, other: Contents<'_>) {
        fn hash_unordered(
            hasher: &DefaultHashBuilder,
            items: impl Iterator<Item = impl Hash>,
        ) -> u64 {
            items.fold(0, |sum, item| sum.wrapping_add(hasher.hash_one(item)))
        }
        let hasher = &DefaultHashBuilder::default();
        let hash = |contents: &Contents<'_>| {
            let symbols = || contents.symbols.iter();
            let globals = hash_unordered(hasher, contents.globals.iter());
            let names = hash_unordered(hasher, symbols().map(|slot| &slot.symbol));
            let offsets = symbols().map(|slot| (&slot.symbol, slot.offset));
            ((globals, names), hash_unordered(hasher, offsets))
        };
        let ((declarations, offsets), other_hashes) = (hash(self), hash(&other));
        if declarations != other_hashes.0 || !self.unresolved.is_empty() {
            self.symbols.clear();
            self.replicas.clear();
            let names = self.globals.drain(..).chain(other.globals);
            self.unresolved.extend(names.map(|global| global.name.into_owned().into()));
        } else if offsets != other_hashes.1 {
            self.symbols.iter_mut().for_each(|slot| slot.offset = None);
        }
        let variables = Contents { variables: other.variables, ..Contents::default() };
        self.variables.extend(variables.into_owned().variables);
    }

    /// Removes what `merge_alternative` has listed twice.
    pub(super) fn remove_duplicates(&mut self) {
        self.unresolved.sort_unstable();
        self.unresolved.dedup();
        self.variables.sort_unstable();
        self.variables.dedup();
    }
}

fn conflicting_declarations_error(signature_symbol: &str) -> Error {
    let name = demangle(signature_symbol);
    error!(
        Mismatch,
        "the linked files declare it with different types or initialisers; declare it in one header"
    )
    .for_global(name.split("_dg_signature<").next().unwrap_or_default())
}

fn read_initial_value(variable: &Variable<'_>, global: &ImageGlobal<'_>) -> Result<Box<[u8]>> {
    if variable.size != global.size {
        let (size, expected) = (variable.size, global.size);
        return Err(error!(Mismatch, "its initialiser has {size} bytes, not {expected}"));
    }
    check_initial_value(variable.evaluate().as_deref(), global)
}

/// Returns a value without its final zeros. It is `None` if it is known to hold an address.
pub(crate) fn check_initial_value(
    value: Option<&[u8]>,
    global: &ImageGlobal<'_>,
) -> Result<Box<[u8]>> {
    let get_len =
        |value: &[u8]| value.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    let prefix = value.map(|value| &value[..get_len(value)]);
    // A cubin has no relocation for the address of a function.
    let prefix = prefix.filter(|prefix| prefix.is_empty() || global.element_code & 32 == 0);
    prefix.map(Into::into).ok_or_else(|| {
        error!(
            Unsupported,
            "its initialiser holds a device address, which is valid in only one module and \
             context; store the address from a kernel"
        )
    })
}
