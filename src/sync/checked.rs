//! The primitives on shuttle or loom, with the interface of the native ones.
//!
//! Both checkers run their threads in turn on one system thread, and switch only inside their own
//! primitives. So a native lock is free for whoever takes it between two such points.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::AcqRel;
use std::time::Instant;

#[cfg(device_global_loom)]
use loom as checker;
#[cfg(device_global_shuttle)]
use shuttle as checker;
#[cfg(device_global_shuttle)]
pub(crate) use shuttle::{
    sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize},
    thread_local,
};

#[cfg(device_global_loom)]
pub(crate) use super::loom_atomics::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use super::rank::Leaf;

/// Loom's macro does not take `const` blocks.
#[cfg(device_global_loom)]
macro_rules! loom_thread_local {
    ($($(#[$attribute:meta])* static $name:ident: $type:ty = const $initial:block;)*) => {
        loom::thread_local! { $(#[allow(unused_braces)] static $name: $type = $initial;)* }
    };
}
#[cfg(device_global_loom)]
pub(crate) use loom_thread_local as thread_local;

/// Ranks are not checked, since all threads share one system thread's locals.
pub(crate) struct Mutex<T, R = Leaf>(checker::sync::Mutex<T>, PhantomData<fn(R)>);

impl<T: Default, R> Default for Mutex<T, R> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

/// Holds `None` only during a wait.
pub(crate) struct MutexGuard<'a, T, R = Leaf>(
    Option<checker::sync::MutexGuard<'a, T>>,
    PhantomData<R>,
);

impl<T, R> Mutex<T, R> {
    pub fn new(value: T) -> Self {
        Self(checker::sync::Mutex::new(value), PhantomData)
    }

    pub fn lock(&self) -> MutexGuard<'_, T, R> {
        MutexGuard(Some(self.0.lock().unwrap_or_else(PoisonError::into_inner)), PhantomData)
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T, R>> {
        self.0.try_lock().ok().map(|guard| MutexGuard(Some(guard), PhantomData))
    }
}

pub(crate) type RwLock<T, R> = Mutex<T, R>;
pub(crate) type RwLockWriteGuard<'a, T, R> = MutexGuard<'a, T, R>;

impl<T, R> RwLock<T, R> {
    pub fn read(&self) -> MutexGuard<'_, T, R> {
        self.lock()
    }

    pub fn write(&self) -> MutexGuard<'_, T, R> {
        self.lock()
    }
}

impl<T, R> Deref for MutexGuard<'_, T, R> {
    type Target = T;
    fn deref(&self) -> &T {
        self.0.as_ref().expect("the guard is not waiting")
    }
}

impl<T, R> DerefMut for MutexGuard<'_, T, R> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("the guard is not waiting")
    }
}

#[derive(Default)]
pub(crate) struct Condvar(checker::sync::Condvar);

impl Condvar {
    pub fn wait<T, R>(&self, guard: &mut MutexGuard<'_, T, R>) {
        let wait = |held| self.0.wait(held).unwrap_or_else(PoisonError::into_inner);
        guard.0 = guard.0.take().map(wait);
    }

    /// Never times out, so that a lost wake-up shows as a deadlock.
    pub fn wait_until<T, R>(&self, guard: &mut MutexGuard<'_, T, R>, _deadline: Instant) {
        self.wait(guard);
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}

/// A checker's own lock cannot outlive one schedule, and a static must.
pub(crate) struct StaticMutex<T>(parking_lot::Mutex<T>);

impl<T> StaticMutex<T> {
    pub const fn new(value: T) -> Self {
        Self(parking_lot::Mutex::new(value))
    }

    pub fn lock(&self) -> parking_lot::MutexGuard<'_, T> {
        // A point at which to switch threads.
        #[cfg(device_global_shuttle)]
        shuttle::thread::sleep(std::time::Duration::ZERO);
        self.0.lock()
    }
}

/// Orders like crossbeam's, whose swap is one `AcqRel` exchange.
#[derive(Default)]
pub(crate) struct AtomicCell<T> {
    exchanges: AtomicUsize,
    value: parking_lot::Mutex<T>,
}

impl<T: Default> AtomicCell<T> {
    pub fn swap(&self, value: T) -> T {
        self.exchanges.fetch_add(1, AcqRel);
        std::mem::replace(&mut self.value.lock(), value)
    }

    pub fn take(&self) -> T {
        self.swap(T::default())
    }
}
