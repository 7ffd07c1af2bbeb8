//! A test program, which every platform can compile.

use crate::{Context, Image, Manifest, Result, Source, limits};

/// A module that any back end can compile. Names are C identifiers.
///
/// Its symbols are numbered: the globals, then the variables. It has these kernels, each launched
/// as one thread, with `u32` arguments but for `pointer`:
///
/// | kernel | does |
/// |---|---|
/// | `add(symbol, word, amount)` | atomically adds to the symbol's `word`th `u32` |
/// | `copy(to, to_byte, from, from_byte, len)` | copies bytes between symbols |
/// | `locate(to, from)` | stores the address of symbol `from`'s value in `to`, as a `u64` |
/// | `fill(pointer, words, value)` | stores `value` in `words` `u32`s |
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Program {
    /// The name and size of each global that it has a slot for.
    pub globals: Vec<(String, usize)>,
    /// The name and initial value of each variable that lives in it.
    pub variables: Vec<(String, Vec<u8>)>,
    /// The variables that are replicas of constants, which kernels only read.
    pub constants: Vec<String>,
    /// See [`Manifest::allow_undeclared`].
    pub allow_undeclared: bool,
}

impl Program {
    /// Makes a program with these globals.
    pub fn new<'a>(globals: impl IntoIterator<Item = (&'a str, usize)>) -> Self {
        Self {
            globals: globals.into_iter().map(|(name, size)| (name.into(), size)).collect(),
            ..Self::default()
        }
    }

    /// Adds a variable.
    #[must_use]
    pub fn variable(mut self, name: &str, initial: impl Into<Vec<u8>>) -> Self {
        self.variables.push((name.into(), initial.into()));
        self
    }

    /// Adds a variable that is the replica of a constant.
    #[must_use]
    pub fn constant(mut self, name: &str, size: usize) -> Self {
        self.constants.push(name.into());
        self.variable(name, vec![0xCC; size])
    }

    /// The names of the symbols, in the order of their numbers.
    pub fn symbols(&self) -> impl Iterator<Item = &str> {
        let globals = self.globals.iter().map(|(name, _)| name.as_str());
        globals.chain(self.variables.iter().map(|(name, _)| name.as_str()))
    }

    /// Loads the compiled program with this one's options. It refuses names and sizes that would
    /// have meant something else in the source.
    pub fn load(&self, context: &Context, compiled: impl Source) -> Result<Image> {
        self.symbols().try_for_each(limits::check_identifier)?;
        let largest = self.globals.iter().map(|(_, size)| *size).max().unwrap_or(0);
        limits::check("the size of a global", largest, limits::MAX_GLOBAL_BYTES)?;
        let replicas = self.variables.iter().filter(|(name, _)| self.constants.contains(name));
        let manifest: Manifest<'_> = replicas
            .fold(compiled.manifest()?, |all, (name, bytes)| all.constant(name, name, bytes.len()));
        context.load_with(
            &compiled,
            &if self.allow_undeclared { manifest.allow_undeclared() } else { manifest },
        )
    }
}
