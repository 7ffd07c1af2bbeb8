//! Finds which globals the kernels of a SPIR-V module use.

use hashbrown::HashSet;

const MAGIC: u32 = 0x0723_0203;
const HEADER_WORDS: usize = 5;
/// From this version on, an entry point lists every global variable that it can reach.
const VERSION_1_4: u32 = 0x1_0400;
const OP_ENTRY_POINT: u32 = 15;
const OP_DECORATE: u32 = 71;
/// `HostAccessINTEL` of `SPV_INTEL_global_variable_decorations`, and of its successor.
const HOST_ACCESS: [u32; 2] = [6147, 6188];

type Word = [u8; 4];

/// Splits operands into the string that starts them, and the rest.
fn split_string(operands: &[Word]) -> Option<(&[u8], &[Word])> {
    let len = memchr::memchr(0, operands.as_flattened())?;
    Some((&operands.as_flattened()[..len], &operands[len / 4 + 1..]))
}

/// Returns the ids by which the host knows them, or `None` if `code` does not tell.
pub(super) fn list_used_globals(code: &[u8]) -> Option<HashSet<Box<[u8]>>> {
    let (header, mut rest) = code.as_chunks::<4>().0.split_at_checked(HEADER_WORDS)?;
    if u32::from_le_bytes(header[0]) != MAGIC || u32::from_le_bytes(header[1]) < VERSION_1_4 {
        return None;
    }
    let (mut used_variables, mut used_ids) = (HashSet::<Word>::new(), HashSet::new());
    while let Some(first) = rest.first().copied().map(u32::from_le_bytes) {
        let instruction = rest.split_off(..first as usize >> 16)?;
        // Entry points come before decorations.
        match (first & 0xffff, instruction.get(1..)?) {
            (OP_ENTRY_POINT, [_model, _function, operands @ ..]) => {
                used_variables.extend(split_string(operands)?.1);
            }
            (OP_DECORATE, [variable, decoration, _access, operands @ ..])
                if HOST_ACCESS.contains(&u32::from_le_bytes(*decoration))
                    && used_variables.contains(variable) =>
            {
                used_ids.insert(split_string(operands)?.0.into());
            }
            _ => {}
        }
    }
    Some(used_ids)
}
