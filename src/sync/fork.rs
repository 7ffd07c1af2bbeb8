//! Notices a fork. A child has copies of locks that other threads held, and no driver state, so
//! its uses are errors and its drops do nothing.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Result;
use crate::error::error;

static FORKED: AtomicBool = AtomicBool::new(false);

/// Starts watching. A process that forks before its first attach has nothing to lose.
pub(crate) fn watch() {
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            FORKED.store(true, Ordering::Relaxed);
        }
        static WATCHING: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handler only stores to an atomic, which a forked child may do.
        WATCHING.call_once(|| unsafe {
            libc::pthread_atfork(None, None, Some(in_child));
        });
    }
}

#[inline]
pub(crate) fn in_child() -> bool {
    FORKED.load(Ordering::Relaxed)
}

#[inline]
pub(crate) fn check() -> Result<()> {
    if in_child() {
        return Err(error!(Forked, "a forked child cannot use its parent's devices"));
    }
    Ok(())
}

/// A value that is leaked in a forked child, because its destructor locks or calls a driver.
#[derive(Clone)]
pub(crate) struct ParentOnly<T>(std::mem::ManuallyDrop<T>);

impl<T> ParentOnly<T> {
    #[inline]
    pub fn new(value: T) -> Self {
        Self(std::mem::ManuallyDrop::new(value))
    }
}

impl<T> Deref for ParentOnly<T> {
    type Target = T;
    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> std::ops::DerefMut for ParentOnly<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T> Drop for ParentOnly<T> {
    #[inline]
    fn drop(&mut self) {
        if !in_child() {
            // SAFETY: this is the only place that drops the value.
            unsafe { std::mem::ManuallyDrop::drop(&mut self.0) }
        }
    }
}
