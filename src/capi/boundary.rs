//! Where errors and panics become status codes, and the statuses of callbacks become errors.

use std::cell::Cell;
use std::ffi::{CStr, c_char};

use super::messages::translate_message;
use super::status::{DG_OK, code_of, describe, dg_status, kind_of};
use crate::error::catch_panic;
use crate::{Error, ErrorKind, Result};

const MESSAGE_BYTES: usize = 1024;

/// It has no destructor, so it still works in the static destructors where runtimes tear down.
struct LastError {
    /// Tells a failure inside a callback from an older one.
    serial: Cell<u64>,
    status: Cell<dg_status>,
    driver_code: Cell<i64>,
    message: Cell<[u8; MESSAGE_BYTES]>,
}

thread_local! {
    static LAST: LastError = const {
        LastError {
            serial: Cell::new(0),
            status: Cell::new(DG_OK),
            driver_code: Cell::new(0),
            message: Cell::new([0; MESSAGE_BYTES]),
        }
    };
}

/// Runs the body of a C function.
#[inline]
pub(super) fn call(body: impl FnOnce() -> Result<()>) -> dg_status {
    match catch_panic("the library", body) {
        Ok(()) => DG_OK,
        Err(error) => fail(&error),
    }
}

/// Runs the body of a release function, which has no status and leaves the last error alone.
#[inline]
pub(super) fn call_and_log(body: impl FnOnce()) {
    let result = catch_panic("the library", || {
        body();
        Ok(())
    });
    if let Err(error) = result {
        tracing::error!(%error, "a release failed");
    }
}

#[cold]
fn fail(error: &Error) -> dg_status {
    remember(code_of(error.kind()), error.driver_code().unwrap_or(0), &translate_message(error))
}

#[cold]
pub(super) fn remember(status: dg_status, driver_code: i64, text: &str) -> dg_status {
    let text = shortened(text).replace('\0', "?");
    let mut message = [0; MESSAGE_BYTES];
    message[..text.len()].copy_from_slice(text.as_bytes());
    LAST.with(|last| {
        last.serial.set(last.serial.get() + 1);
        last.status.set(status);
        last.driver_code.set(driver_code);
        last.message.set(message);
    });
    status
}

/// Keeps both ends, because the global's name comes first and the cause last.
fn shortened(text: &str) -> String {
    if text.len() < MESSAGE_BYTES {
        return text.to_owned();
    }
    let half = (MESSAGE_BYTES - 4) / 2;
    let head = (0..=half).rev().find_map(|end| text.get(..end));
    let tail = (text.len() - half..).find_map(|start| text.get(start..));
    format!("{}...{}", head.unwrap_or_default(), tail.unwrap_or_default())
}

pub(super) fn last_message() -> *const c_char {
    LAST.with(|last| last.message.as_ptr().cast_const().cast())
}

pub(super) fn last_driver_code() -> i64 {
    LAST.with(|last| last.driver_code.get())
}

/// Runs a C callback. Its error has the message of `dg_fail`, or of a call that failed inside it.
#[inline]
pub(super) fn callback(what: &str, run: impl FnOnce() -> dg_status) -> Result<()> {
    let serial = LAST.with(|last| last.serial.get());
    match run() {
        DG_OK => Ok(()),
        status => Err(callback_error(what, status, serial)),
    }
}

#[cold]
fn callback_error(what: &str, status: dg_status, serial_before: u64) -> Error {
    let kind = kind_of(status);
    let (cause, driver_code) = LAST.with(|last| {
        if last.serial.get() == serial_before || last.status.get() != status {
            let driver_code = if kind.is_some() { 0 } else { status.into() };
            return (format!("{what} failed with {}", describe(status)), driver_code);
        }
        let message = last.message.get();
        let message = CStr::from_bytes_until_nul(&message).unwrap_or_default().to_string_lossy();
        (format!("{what} failed: {message}"), last.driver_code.get())
    });
    let error = Error::new(kind.unwrap_or(ErrorKind::Driver), cause);
    if driver_code == 0 { error } else { error.with_driver_code(driver_code) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capi::status::DG_PANICKED;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(call(|| panic!("out of cheese")), DG_PANICKED);
        let message = LAST.with(|last| last.message.get());
        assert!(message.starts_with(b"the library panicked: out of cheese\0"));
    }

    #[test]
    fn a_long_message_keeps_both_ends_and_whole_characters() {
        for padding in 0..3 {
            let short = shortened(&format!("{}{}end", "a".repeat(padding), "€".repeat(900)));
            assert!(short.len() < MESSAGE_BYTES && short.contains("€...€"));
            assert!(short.ends_with("€end"));
        }
    }
}
