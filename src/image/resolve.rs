//! Reads the declarations of globals from a loaded module, when its bytes did not tell them.

use std::borrow::Cow;

use super::symbols::{Symbols, missing_symbol_error};
use crate::backend::{Memory, Symbol};
use crate::copy::require_scratch;
use crate::error::{Result, allocate_zeroed, error};
use crate::format::header::{
    Contents, DESCRIPTOR_SUFFIX, INITIAL_SUFFIX, SLOT_SUFFIX, get_replica_name,
    obsolete_header_error,
};
use crate::format::symbol::mangle;
use crate::format::variable::{Initialiser, Variable};
use crate::memory::DeviceSlice;
use crate::queue::CommandEncoder;

struct FoundVariable {
    symbol: String,
    address: u64,
    size: usize,
    is_constant: bool,
}

/// Adds the variables that the header emits for the global `name`.
fn find_variables(
    symbols: Symbols<'_>,
    name: &str,
    is_optional: bool,
    found: &mut Vec<FoundVariable>,
) -> Result<()> {
    let mut find = |source_name: &str, is_constant| -> Result<bool> {
        let symbol = mangle(source_name).into_owned();
        let Some(Symbol { address, size }) = symbols.find(&symbol)? else { return Ok(false) };
        let size = size.ok_or_else(|| error!(Unsupported, "the driver does not report sizes"))?;
        found.push(FoundVariable { symbol, address, size, is_constant });
        Ok(true)
    };
    let mut is_found = find(&format!("{name}{SLOT_SUFFIX}"), true)?;
    if !is_found && find(&format!("{name}{DESCRIPTOR_SUFFIX}"), true)? {
        // NVRTC omits a slot that no kernel uses.
        is_found = find(name, true)? || find(&get_replica_name(name), true).map(|_| true)?;
    }
    if is_found {
        return find(&format!("{name}{INITIAL_SUFFIX}"), false).map(drop);
    }
    match symbols.find(&mangle(name))? {
        _ if is_optional => Ok(()),
        Some(Symbol { size: Some(16), .. }) => Err(obsolete_header_error(name)),
        Some(_) => Err(error!(Mismatch, "the module's variable is not a DEVICE_GLOBAL")),
        None => Err(missing_symbol_error(&mangle(&format!("{name}{SLOT_SUFFIX}")))),
    }
}

/// If `is_optional`, names that the module lacks are skipped.
pub(super) fn resolve_globals(
    encoder: &mut CommandEncoder<'_>,
    symbols: Symbols<'_>,
    names: &[Cow<'_, str>],
    is_optional: bool,
) -> Result<Contents<'static>> {
    let mut found = Vec::new();
    for name in names {
        find_variables(symbols, name, is_optional, &mut found)
            .map_err(|error| error.for_global(name))?;
    }
    let mut values = allocate_zeroed::<u8>(found.iter().map(|variable| variable.size).sum())?;
    if !values.is_empty() {
        let (scratch, mut offset) = (require_scratch(encoder, values.len())?, 0);
        for &FoundVariable { address, size, .. } in &found {
            // SAFETY: the driver has reported this variable of a module that the caller holds.
            encoder.copy(scratch.slice(offset, size), unsafe {
                DeviceSlice::new(address, size, Memory::Symbol)
            })?;
            offset += size;
        }
        encoder.read_blocking(&mut values, scratch)?;
    }
    let contents = Contents::collect(|visit| {
        let mut values = &values[..];
        found.iter().try_for_each(|&FoundVariable { ref symbol, size, is_constant, .. }| {
            let initialiser = Initialiser::Bytes(values.split_off(..size).unwrap_or_default());
            visit(Variable { symbol, size, is_constant, offset: None, initialiser })
        })
    })?;
    Ok(contents.into_owned())
}
