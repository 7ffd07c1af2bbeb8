//! Refuses writes to a program's constants on a CPU device.
//!
//! The driver finds a constant like any variable, but keeps it in read-only memory of this
//! process, where a copy would crash.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::Result;
use crate::backend::Symbol;
use crate::error::error;

const MIN_PAGE_BYTES: u64 = 4096;

/// The span of the constants that look-ups have found. No write outside it needs checking.
pub(super) struct Constants {
    start: AtomicU64,
    end: AtomicU64,
}

impl Constants {
    pub fn new() -> Self {
        Self { start: u64::MAX.into(), end: 0.into() }
    }

    /// Takes note of a symbol on a CPU device. `writable_page` is the last such page of its program,
    /// which saves a system call for most symbols.
    pub fn notice(&self, Symbol { address, size }: Symbol, writable_page: &AtomicU64) {
        let page = address / MIN_PAGE_BYTES;
        if writable_page.load(Ordering::Relaxed) == page {
            return;
        }
        if !is_read_only(address) {
            writable_page.store(page, Ordering::Relaxed);
        } else {
            self.start.fetch_min(address, Ordering::Release);
            self.end.fetch_max(address + size.unwrap_or(1) as u64, Ordering::Release);
        }
    }

    /// Fails if a write to one of these addresses would hit a constant.
    #[inline]
    pub fn check(&self, mut addresses: impl Iterator<Item = u64>) -> Result<()> {
        let span = self.start.load(Ordering::Acquire)..self.end.load(Ordering::Acquire);
        if !span.is_empty() && addresses.any(|at| span.contains(&at) && is_read_only(at)) {
            return Err(error!(AccessDenied, "it is a constant of its program"));
        }
        Ok(())
    }
}

/// Has the system add 0 to the word there, which changes nothing and reports a fault as an error.
#[cfg(target_os = "linux")]
fn is_read_only(address: u64) -> bool {
    let (nobody_waits, word) = (0_u32, address & !3);
    let wake = libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG;
    let add_zero = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0);
    // SAFETY: the addition is atomic, and the system checks the address.
    let status =
        unsafe { libc::syscall(libc::SYS_futex, &nobody_waits, wake, 0, 0_usize, word, add_zero) };
    status < 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
}

#[cfg(not(target_os = "linux"))]
fn is_read_only(_: u64) -> bool {
    false
}
