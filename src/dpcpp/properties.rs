//! An image's half: the properties that DPC++ attaches to it.

use std::borrow::Cow;
use std::ffi::{CStr, c_char};

use hashbrown::HashMap;

use super::text;
use crate::error::error;
use crate::{Error, Manifest, Result, limits};

const GLOBALS: &str = "SYCL/device globals";
const METADATA: &str = "SYCL/program metadata";
const MAPPING: &str = "@global_id_mapping";

/// The device globals of one DPC++ image.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Properties {
    pub(super) globals: Vec<Listed>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Listed {
    pub id: String,
    /// `None` if the module knows it by its id, as SPIR-V does.
    pub symbol: Option<String>,
    pub shape: Shape,
}

/// What an image says of a global.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub size: usize,
    pub image_scope: bool,
}

impl std::fmt::Display for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes{}", self.size, if self.image_scope { " in image scope" } else { "" })
    }
}

/// DPC++'s `_sycl_device_binary_property_set_struct`.
#[repr(C)]
pub(crate) struct RawPropertySet {
    name: *const c_char,
    begin: *const RawProperty,
    end: *const RawProperty,
}

/// DPC++'s `_sycl_device_binary_property_struct`.
#[repr(C)]
struct RawProperty {
    name: *const c_char,
    value: *const u8,
    kind: u32,
    size: usize,
}

/// # Safety
/// If the pointers are in order and not null, they delimit an array that is valid for `'a`.
pub(super) unsafe fn read_range<'a, T>(
    begin: *const T,
    end: *const T,
    what: &str,
) -> Result<&'a [T]> {
    let len = end.addr().checked_sub(begin.addr());
    let len =
        len.filter(|&len| len.is_multiple_of(size_of::<T>()) && (len == 0 || !begin.is_null()));
    let len =
        len.ok_or_else(|| error!(MalformedImage, "the end of {what} does not fit its start"))?;
    limits::check("the size of a part of the image", len, limits::MAX_IMAGE_BYTES)?;
    if len == 0 {
        return Ok(&[]);
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(begin, len / size_of::<T>()) })
}

/// # Safety
/// `text` is null, or a C string that is valid for `'a`.
pub(super) unsafe fn read_text<'a>(text: *const c_char, what: &str) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_str().ok()).flatten();
    text.ok_or_else(|| error!(MalformedImage, "{what} is null or not UTF-8"))
}

impl Listed {
    pub fn symbol(&self) -> &str {
        self.symbol.as_deref().unwrap_or(&self.id)
    }
}

impl Properties {
    /// Reads the text of a `.prop` file.
    pub fn parse(text: impl AsRef<[u8]>) -> Result<Self> {
        let mut reader = Reader::default();
        text::read(text.as_ref(), |set, name, value| reader.add(set, name, || value.bytes()))?;
        reader.finish()
    }

    /// Reads properties as the runtime finds them in memory: each is its set's name, its own name,
    /// and the `ValSize` bytes at `ValAddr`. Those that are not about globals are skipped.
    pub fn from_values<'a>(
        properties: impl IntoIterator<Item = (&'a str, &'a str, &'a [u8])>,
    ) -> Result<Self> {
        let mut reader = Reader::default();
        for (set, name, value) in properties {
            reader.add(set, name, || Ok(value.into()))?;
        }
        reader.finish()
    }

    /// # Safety
    /// The pointers are an image's `PropertySetsBegin` and `PropertySetsEnd`.
    pub(crate) unsafe fn from_raw(
        begin: *const RawPropertySet,
        end: *const RawPropertySet,
    ) -> Result<Self> {
        const BYTE_ARRAY: u32 = 2;
        let mut reader = Reader::default();
        // SAFETY: the caller's promise.
        unsafe {
            for set in read_range(begin, end, "the property sets")? {
                let set_name = read_text(set.name, "the name of a property set")?;
                for &RawProperty { name, value, kind, size } in
                    read_range(set.begin, set.end, set_name)?
                {
                    reader.add(set_name, read_text(name, "the name of a property")?, || {
                        let bytes = read_range(value, value.wrapping_add(size), "its value");
                        let bytes = (kind == BYTE_ARRAY)
                            .then_some(bytes)
                            .ok_or("it is not a byte array")?;
                        bytes.map(Into::into).map_err(|error| error.to_string())
                    })?;
                }
            }
        }
        reader.finish()
    }

    /// Lists the globals under their unique ids, for loading or adopting the image.
    pub fn manifest(&self) -> Manifest<'_> {
        self.globals.iter().fold(Manifest::new(), |manifest, listed| match listed.shape {
            Shape { size, image_scope: true } => {
                manifest.image_scope(&listed.id, listed.symbol(), size)
            }
            Shape { size, image_scope: false } => manifest.slot(&listed.id, listed.symbol(), size),
        })
    }

    #[cfg(feature = "capi")]
    pub(crate) fn listed(&self) -> &[Listed] {
        &self.globals
    }
}

/// Takes properties in any order.
#[derive(Default)]
struct Reader {
    globals: Vec<Listed>,
    positions: HashMap<String, usize>,
    mappings: Vec<(String, String)>,
}

fn malformed(set: &str, name: &str, cause: impl std::fmt::Display) -> Error {
    error!(MalformedImage, "the property {name:?} of {set:?} is malformed: {cause}")
}

impl Reader {
    /// `value` is asked only for a property that matters, and gives the cause if it has no bytes.
    fn add<'v>(
        &mut self,
        set: &str,
        name: &str,
        value: impl FnOnce() -> Result<Cow<'v, [u8]>, String>,
    ) -> Result<()> {
        let id = match (set, name.strip_suffix(MAPPING)) {
            (GLOBALS, _) => name,
            (METADATA, Some(id)) => id,
            _ => return Ok(()),
        };
        let count = self.globals.len().max(self.mappings.len()) + 1;
        limits::check("the number of globals", count, limits::MAX_GLOBALS)?;
        limits::check("the length of an id", id.len(), limits::MAX_NAME_BYTES)?;
        let added = value().and_then(|value| {
            limits::check_name(id).map_err(|error| error.to_string())?;
            let payload = payload(&value)?;
            if set == GLOBALS {
                self.add_global(id, payload)
            } else {
                self.add_mapping(id, payload)
            }
        });
        added.map_err(|cause| malformed(set, name, cause).for_global(id))
    }

    fn add_global(&mut self, id: &str, payload: &[u8]) -> Result<(), String> {
        let ([size, image_scope], []) = payload.as_chunks::<4>() else {
            return Err(format!("it has {} bytes, not a size and a flag of 4 each", payload.len()));
        };
        let shape =
            Shape { size: u32::from_le_bytes(*size) as usize, image_scope: *image_scope != [0; 4] };
        if shape.size == 0 {
            return Err("its size is 0".into());
        }
        if self.positions.insert(id.into(), self.globals.len()).is_some() {
            return Err("it appears twice".into());
        }
        self.globals.push(Listed { id: id.into(), symbol: None, shape });
        Ok(())
    }

    fn add_mapping(&mut self, id: &str, payload: &[u8]) -> Result<(), String> {
        let symbol = std::str::from_utf8(payload).map_err(|_| "its symbol is not UTF-8")?;
        limits::check_name(symbol).map_err(|error| error.to_string())?;
        self.mappings.push((id.into(), symbol.into()));
        Ok(())
    }

    fn finish(mut self) -> Result<Properties> {
        for (id, symbol) in self.mappings {
            let cause = match self.positions.get(&id) {
                Some(&position) if self.globals[position].symbol.replace(symbol).is_none() => {
                    continue;
                }
                Some(_) => "it appears twice".into(),
                None => format!("{GLOBALS:?} does not list its global"),
            };
            return Err(malformed(METADATA, &format!("{id}{MAPPING}"), cause).for_global(&id));
        }
        // Two globals in one symbol would overwrite each other's slot.
        let mut symbols = hashbrown::HashSet::with_capacity(self.globals.len());
        if let Some(second) = self.globals.iter().find(|listed| !symbols.insert(listed.symbol())) {
            let cause = format!("another global has the symbol {:?} too", second.symbol());
            return Err(malformed(GLOBALS, &second.id, cause).for_global(&second.id));
        }
        drop(symbols);
        Ok(Properties { globals: self.globals })
    }
}

/// A byte array starts with the length of the rest, in bits.
fn payload(value: &[u8]) -> Result<&[u8], String> {
    let (bits, payload) = value.split_first_chunk().ok_or("it is too short to state its length")?;
    match (u64::from_le_bytes(*bits), 8 * payload.len() as u64) {
        (stated, held) if stated == held => Ok(payload),
        (stated, held) => Err(format!("it states {stated} bits but has {held}")),
    }
}
