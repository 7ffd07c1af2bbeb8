//! What an image declares, and the code that it comes from.

use std::borrow::Cow;

use crate::backend::Code;
use crate::error::Result;
use crate::format::header::{Contents, ImageGlobal, SlotSymbol};
use crate::registry::ValueOrigin;
use crate::{format, limits};

/// The globals that an image uses.
///
/// [`Context::load`](crate::Context::load) works this out by itself. Give one to load with options,
/// to adopt a module, or for code that the library cannot read.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Manifest<'a> {
    pub(super) contents: Contents<'a>,
    /// See `located`. It is empty if the driver is to be asked.
    pub(super) addresses: Vec<u64>,
    /// The image's bytes were read, so `contents` lists every variable of the module.
    pub(super) is_discovered: bool,
    /// Added to the error for a kernel that the driver cannot load.
    pub(super) link_advice: &'static str,
    pub(super) image_scope: Vec<ListedVariable<'a>>,
    /// For the globals that nothing gives a value.
    pub(super) default_origin: ValueOrigin,
}

#[derive(Clone, Debug)]
pub(super) struct ListedVariable<'a> {
    pub name: Cow<'a, str>,
    pub symbol: Cow<'a, str>,
    pub size: usize,
}

impl<'a> Manifest<'a> {
    /// Lists nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Finds the globals of `device_global.cuh`, and the module's own variables, in PTX, a cubin
    /// or a fatbin.
    pub fn discover(image: &'a (impl AsRef<[u8]> + ?Sized)) -> Result<Self> {
        let contents = format::read_contents(image.as_ref())?;
        Ok(Self {
            contents,
            is_discovered: true,
            link_advice: format::get_link_advice(image.as_ref()),
            ..Self::default()
        })
    }

    /// Lists globals of `device_global.cuh` by name, for a module whose bytes are not at hand.
    /// Their types and initialisers are read from the module.
    ///
    /// The driver cannot list a module's variables. So a plain variable with a global's name goes
    /// unnoticed, and templates, and `static` variables in namespaces, are found only by symbol.
    pub fn names<N: Into<Cow<'a, str>>>(names: impl IntoIterator<Item = N>) -> Self {
        let unresolved = names.into_iter().map(Into::into).collect();
        Self { contents: Contents { unresolved, ..Contents::default() }, ..Self::default() }
    }

    /// Lists a global of `size` bytes. The library writes its address to the first 8 bytes of the
    /// module's variable `symbol`.
    pub fn slot(
        mut self,
        name: impl Into<Cow<'a, str>>,
        symbol: impl Into<Cow<'a, str>>,
        size: usize,
    ) -> Self {
        let Contents { globals, symbols, .. } = &mut self.contents;
        symbols.push(SlotSymbol {
            symbol: symbol.into(),
            global_index: Some(globals.len() as u32),
            descriptor: None,
            is_constant: false,
            offset: None,
        });
        globals.push(ImageGlobal {
            name: name.into(),
            size,
            element_code: 0,
            is_constant: false,
            initial: None,
        });
        self
    }

    /// Lists a [constant](crate::Declaration::constant) of `size` bytes, whose replica is the
    /// module's variable `symbol`.
    pub fn constant(
        mut self,
        name: impl Into<Cow<'a, str>>,
        symbol: impl Into<Cow<'a, str>>,
        size: usize,
    ) -> Self {
        let Contents { globals, replicas, .. } = &mut self.contents;
        replicas.push((globals.len() as u32, symbol.into()));
        globals.push(ImageGlobal {
            name: name.into(),
            size,
            element_code: 0,
            is_constant: true,
            initial: None,
        });
        self
    }

    /// Describes a linked file's module. `addresses` has those of
    /// `contents.symbols`, and then those of `contents.replicas`.
    #[cfg(feature = "capi")]
    pub(crate) fn located(contents: Contents<'a>, addresses: Vec<u64>) -> Self {
        let default_origin = ValueOrigin::LinkedZeros;
        Self { contents, addresses, is_discovered: true, default_origin, ..Self::default() }
    }

    /// Lists a global whose value is the module's variable `symbol`.
    ///
    /// A variable whose symbol is its name needs no listing, if the driver tells its size.
    pub fn image_scope(
        mut self,
        name: impl Into<Cow<'a, str>>,
        symbol: impl Into<Cow<'a, str>>,
        size: usize,
    ) -> Self {
        self.image_scope.push(ListedVariable { name: name.into(), symbol: symbol.into(), size });
        self
    }

    pub(crate) fn check_limits(&self) -> Result<()> {
        let (count, max_len) = (self.globals())
            .fold((0, 0), |(count, max_len), (name, _)| (count + 1, name.len().max(max_len)));
        let listed = self.contents.symbols.iter().filter(|slot| !slot.is_constant);
        let symbols =
            listed.map(|slot| &slot.symbol).chain(self.image_scope.iter().map(|each| &each.symbol));
        let max_len = symbols.fold(max_len, |max_len, symbol| symbol.len().max(max_len));
        limits::check("the number of globals", count, limits::MAX_GLOBALS)?;
        limits::check("the length of a name", max_len, limits::MAX_NAME_BYTES)
    }

    /// Lets the image's globals start as zeros if they have neither a host declaration nor an
    /// initialiser by their first use. Without this, that is an error, because it is usually a
    /// misspelling.
    pub fn allow_undeclared(mut self) -> Self {
        self.default_origin = ValueOrigin::DefaultZeros;
        self
    }

    /// The names listed, each with its size if that is known before loading.
    pub fn globals(&self) -> impl Iterator<Item = (&str, Option<usize>)> {
        let shared = self.contents.globals.iter().map(|global| (&*global.name, Some(global.size)));
        let unresolved = self.contents.unresolved.iter().map(|name| (&**name, None));
        let variables = self.image_scope.iter().map(|listed| (&*listed.name, Some(listed.size)));
        shared.chain(unresolved).chain(variables)
    }
}

/// Code that [`Context::load`](crate::Context::load) takes: the bytes or text of PTX, a cubin or a
/// fatbin, or a back end's own kind of module.
pub trait Source {
    /// The code, as the back end gets it.
    fn code(&self) -> Code<'_>;

    /// The globals that the code uses.
    fn manifest(&self) -> Result<Manifest<'_>>;
}

macro_rules! impl_source_for_bytes {
    ($({$($generics:tt)*} $type:ty),*) => {$(
        impl<$($generics)*> Source for $type {
            fn code(&self) -> Code<'_> {
                Code::Bytes(self.as_ref())
            }

            fn manifest(&self) -> Result<Manifest<'_>> {
                Manifest::discover(self)
            }
        }
    )*};
}

impl_source_for_bytes!({} str, {} String, {} [u8], {} Vec<u8>, {const N: usize} [u8; N]);

impl<S: Source + ?Sized> Source for &S {
    fn code(&self) -> Code<'_> {
        S::code(self)
    }

    fn manifest(&self) -> Result<Manifest<'_>> {
        S::manifest(self)
    }
}
