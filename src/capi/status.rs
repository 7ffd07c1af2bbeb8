//! Status codes, and the calling thread's last error.

use std::ffi::c_char;

use crate::ErrorKind;

/// `DG_OK`, or the cause of a failure. The numbers never change.
pub type dg_status = i32;

/// The call succeeded.
pub const DG_OK: dg_status = 0;
/// An argument can never be right, such as a null pointer or an alignment of 3.
pub const DG_INVALID_ARGUMENT: dg_status = 1;
/// A size or a count is past a limit, which the message states.
pub const DG_LIMIT_EXCEEDED: dg_status = 2;
/// No global, variable or kernel has that name or address.
pub const DG_NOT_FOUND: dg_status = 3;
/// Two descriptions of one global disagree.
pub const DG_MISMATCH: dg_status = 4;
/// The host has already declared that name or address.
pub const DG_DUPLICATE: dg_status = 5;
/// An image uses a global that the host has not declared.
pub const DG_UNDECLARED: dg_status = 6;
/// More than one loaded image holds an image-scope global of that name.
pub const DG_AMBIGUOUS: dg_status = 7;
/// A copy reaches outside the global.
pub const DG_OUT_OF_BOUNDS: dg_status = 8;
/// The global's host access forbids the copy.
pub const DG_ACCESS_DENIED: dg_status = 9;
/// The global lives in its module, so the library cannot allocate or remove it.
pub const DG_IMAGE_SCOPE: dg_status = 10;
/// A loaded image still uses the global.
pub const DG_IN_USE: dg_status = 11;
/// The global has been unregistered.
pub const DG_UNREGISTERED: dg_status = 12;
/// The image has been unloaded.
pub const DG_UNLOADED: dg_status = 13;
/// The context has been torn down.
pub const DG_TORN_DOWN: dg_status = 14;
/// The native context was reset or destroyed from outside.
pub const DG_CONTEXT_LOST: dg_status = 15;
/// The arguments belong to different contexts or registries.
pub const DG_WRONG_CONTEXT: dg_status = 16;
/// The call would break a graph capture.
pub const DG_CAPTURING: dg_status = 17;
/// The call would wait for something that the calling thread holds.
pub const DG_WOULD_DEADLOCK: dg_status = 18;
/// Every handle up to the cache's cap is leased.
pub const DG_EXHAUSTED: dg_status = 19;
/// The image's bytes cannot be read.
pub const DG_MALFORMED_IMAGE: dg_status = 20;
/// The back end lacks the feature.
pub const DG_UNSUPPORTED: dg_status = 21;
/// The driver is not installed, or has no device.
pub const DG_DRIVER_MISSING: dg_status = 22;
/// Host or device memory ran out.
pub const DG_OUT_OF_MEMORY: dg_status = 23;
/// Work on the device failed, and the context cannot run any more.
pub const DG_DEVICE_FAULT: dg_status = 24;
/// The driver reported another error; see `dg_error_driver_code`.
pub const DG_DRIVER: dg_status = 25;
/// The process is a forked child, which cannot use its parent's contexts.
pub const DG_FORKED: dg_status = 26;
/// The library met a fault of its own, or a callback panicked or threw.
pub const DG_PANICKED: dg_status = 27;

macro_rules! codes {
    ($($kind:ident => $code:ident,)*) => {
        pub(super) fn code_of(kind: ErrorKind) -> dg_status {
            match kind {
                $(ErrorKind::$kind => $code,)*
            }
        }

        pub(super) fn kind_of(status: dg_status) -> Option<ErrorKind> {
            match status {
                $($code => Some(ErrorKind::$kind),)*
                _ => None,
            }
        }

        fn name_of(status: dg_status) -> &'static str {
            match status {
                DG_OK => "DG_OK\0",
                $($code => concat!(stringify!($code), "\0"),)*
                _ => "an unknown status\0",
            }
        }
    };
}

codes! {
    InvalidArgument => DG_INVALID_ARGUMENT,
    LimitExceeded => DG_LIMIT_EXCEEDED,
    NotFound => DG_NOT_FOUND,
    Mismatch => DG_MISMATCH,
    Duplicate => DG_DUPLICATE,
    Undeclared => DG_UNDECLARED,
    Ambiguous => DG_AMBIGUOUS,
    OutOfBounds => DG_OUT_OF_BOUNDS,
    AccessDenied => DG_ACCESS_DENIED,
    ImageScope => DG_IMAGE_SCOPE,
    InUse => DG_IN_USE,
    Unregistered => DG_UNREGISTERED,
    Unloaded => DG_UNLOADED,
    TornDown => DG_TORN_DOWN,
    ContextLost => DG_CONTEXT_LOST,
    WrongContext => DG_WRONG_CONTEXT,
    Capturing => DG_CAPTURING,
    WouldDeadlock => DG_WOULD_DEADLOCK,
    Exhausted => DG_EXHAUSTED,
    MalformedImage => DG_MALFORMED_IMAGE,
    Unsupported => DG_UNSUPPORTED,
    DriverMissing => DG_DRIVER_MISSING,
    OutOfMemory => DG_OUT_OF_MEMORY,
    DeviceFault => DG_DEVICE_FAULT,
    Driver => DG_DRIVER,
    Forked => DG_FORKED,
    Panicked => DG_PANICKED,
}

/// A status for a message: its name, or the number of one that has none.
pub(super) fn describe(status: dg_status) -> String {
    match kind_of(status) {
        Some(_) => name_of(status).trim_end_matches('\0').into(),
        None => format!("status {status}"),
    }
}

/// The library's version, such as "0.2.0".
#[unsafe(no_mangle)]
pub extern "C" fn dg_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The name of a status, such as "DG_NOT_FOUND". The text is static.
#[unsafe(no_mangle)]
pub extern "C" fn dg_status_name(status: dg_status) -> *const c_char {
    name_of(status).as_ptr().cast()
}
