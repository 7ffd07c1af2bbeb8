//! Sizes and counts past which a call fails at once with
//! [`LimitExceeded`](crate::ErrorKind::LimitExceeded).

use crate::Result;
use crate::error::error;

/// Bytes in the name of a global, a variable or a kernel.
pub const MAX_NAME_BYTES: usize = 4096;
/// Bytes in a symbol, which leaves room for the mangling of the longest name.
pub(crate) const MAX_SYMBOL_BYTES: usize = 2 * MAX_NAME_BYTES;
/// Bytes in one global: 1 TiB.
pub const MAX_GLOBAL_BYTES: usize = 1 << 40;
/// Bytes in one constant: all of a CUDA module's constant memory, of which its descriptor takes 8.
pub const MAX_CONSTANT_BYTES: usize = 1 << 16;
/// The alignment of a global, in bytes.
pub const MAX_ALIGNMENT: usize = 4096;
/// Globals in one registry at one time, and in one manifest. The compiler limits a module to 4,096
/// `DEVICE_GLOBAL`s, or 2,730 with `-rdc`, which fill its 64 KiB of constant memory.
pub const MAX_GLOBALS: usize = 1 << 21;
/// Bytes in an image, after decompression: 2 GiB.
pub const MAX_IMAGE_BYTES: usize = 1 << 31;
/// Devices in one context.
pub const MAX_DEVICES: usize = 1024;
/// Queues or events that one call adds to a pool.
pub const MAX_POOL_SIZE: usize = 1 << 16;
/// The `max_handles` of a handle cache.
pub const MAX_HANDLES: usize = 4096;

#[inline]
pub(crate) fn check(what: &str, value: usize, limit: usize) -> Result<()> {
    if value > limit {
        return Err(error!(LimitExceeded, "{what} is {value}, and the limit is {limit}"));
    }
    Ok(())
}

/// Accepts any text that a driver can take as a symbol.
pub(crate) fn check_name(name: &str) -> Result<()> {
    check("the length of the name", name.len(), MAX_NAME_BYTES)?;
    if name.is_empty() || name.contains('\0') {
        return Err(error!(InvalidArgument, "the name {name:?} is empty or holds a NUL"));
    }
    Ok(())
}

/// Accepts a name that can be written into C source as it is.
pub(crate) fn check_identifier(name: &str) -> Result<()> {
    check_name(name)?;
    let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if !is_word || name.as_bytes()[0].is_ascii_digit() {
        return Err(error!(InvalidArgument, "it is not a C identifier").for_global(name));
    }
    Ok(())
}
