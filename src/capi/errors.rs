//! This thread's last failure.

use std::ffi::{CStr, c_char};

use super::status::dg_status;
use super::{boundary, pointers};

/// The global, the device and the cause of this thread's last failure. It is never null, and lasts
/// until the thread's next failure. One of over 1023 bytes loses its middle.
#[unsafe(no_mangle)]
pub extern "C" fn dg_error_message() -> *const c_char {
    boundary::last_message()
}

/// The driver's own code for this thread's last failure, or 0.
#[unsafe(no_mangle)]
pub extern "C" fn dg_error_driver_code() -> i64 {
    boundary::last_driver_code()
}

/// Lets a callback explain its failure: `return dg_fail(DG_DRIVER, code, "why");`.
/// It returns `status`. `message` is optional.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dg_fail(
    status: dg_status,
    driver_code: i64,
    message: *const c_char,
) -> dg_status {
    let message = unsafe { pointers::optional_c_text(message) }.map(CStr::to_string_lossy);
    boundary::remember(status, driver_code, message.as_deref().unwrap_or("a callback failed"))
}
