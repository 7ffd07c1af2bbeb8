//! Finds a module's symbols on one device.

use std::ffi::CStr;

use smallvec::SmallVec;

use crate::backend::Symbol;
use crate::backend::driver::ActiveDriver;
use crate::error::{Error, Result, error};
use crate::limits;
use crate::memory::NativeModule;

#[derive(Clone, Copy)]
pub(super) struct Symbols<'a> {
    pub driver: ActiveDriver<'a>,
    pub module: &'a NativeModule,
    pub device: usize,
}

impl Symbols<'_> {
    #[inline]
    pub fn find(&self, symbol: &str) -> Result<Option<Symbol>> {
        let mut name = SmallVec::<u8, 128>::new();
        name.extend_from_slice_copy(symbol.as_bytes());
        name.push(0);
        match CStr::from_bytes_with_nul(&name) {
            Ok(name) if (1..=limits::MAX_SYMBOL_BYTES).contains(&symbol.len()) => {
                // SAFETY: a module is unloaded only after it is dropped.
                unsafe { self.driver.symbol(self.module.raw, self.device, name) }
            }
            _ => limits::check_name(symbol).map(|()| None),
        }
    }

    /// Returns the address of a symbol that has at least `min_size` bytes.
    #[inline]
    pub fn require(&self, symbol: &str, min_size: usize) -> Result<u64> {
        match self.find(symbol)? {
            Some(Symbol { size: Some(size), .. }) if size < min_size => {
                Err(error!(Mismatch, "the symbol {symbol:?} has {size} bytes, not {min_size}"))
            }
            Some(found) => Ok(found.address),
            None => Err(missing_symbol_error(symbol)),
        }
    }
}

pub(super) fn missing_symbol_error(symbol: &str) -> Error {
    error!(NotFound, "the module has no symbol {symbol:?}")
}
