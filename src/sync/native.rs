//! The primitives of ordinary builds. Locks have a [`Rank`].

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
pub(crate) use std::thread_local;
use std::time::Instant;

pub(crate) use crossbeam_utils::atomic::AtomicCell;
use crossbeam_utils::sync::{ShardedLock, ShardedLockWriteGuard};

use super::rank::{HeldRank, Leaf, Rank};

pub(crate) struct Mutex<T, R = Leaf>(parking_lot::Mutex<T>, PhantomData<fn(R)>);

/// A lock for a static.
pub(crate) type StaticMutex<T> = Mutex<T>;

/// A lock whose readers on different threads do not share a cache line.
pub(crate) struct RwLock<T, R>(ShardedLock<T>, PhantomData<fn(R)>);

pub(crate) struct RankedGuard<G, R: Rank>(G, HeldRank<R>);
pub(crate) type MutexGuard<'a, T, R = Leaf> = RankedGuard<parking_lot::MutexGuard<'a, T>, R>;
pub(crate) type RwLockWriteGuard<'a, T, R> = RankedGuard<ShardedLockWriteGuard<'a, T>, R>;

impl<T, R: Rank> Mutex<T, R> {
    pub const fn new(value: T) -> Self {
        Self(parking_lot::Mutex::new(value), PhantomData)
    }

    #[inline(always)]
    #[track_caller]
    pub fn lock(&self) -> MutexGuard<'_, T, R> {
        let rank = HeldRank::acquire();
        RankedGuard(self.0.lock(), rank)
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T, R>> {
        Some(RankedGuard(self.0.try_lock()?, HeldRank::acquire_unordered()))
    }
}

impl<T: Default, R: Rank> Default for Mutex<T, R> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T, R: Rank> RwLock<T, R> {
    #[inline]
    #[track_caller]
    pub fn read(&self) -> impl Deref<Target = T> {
        let rank = HeldRank::<R>::acquire();
        RankedGuard(self.0.read().unwrap_or_else(PoisonError::into_inner), rank)
    }

    #[track_caller]
    pub fn write(&self) -> RwLockWriteGuard<'_, T, R> {
        let rank = HeldRank::acquire();
        RankedGuard(self.0.write().unwrap_or_else(PoisonError::into_inner), rank)
    }
}

impl<T: Default, R> Default for RwLock<T, R> {
    fn default() -> Self {
        Self(ShardedLock::default(), PhantomData)
    }
}

impl<G: Deref, R: Rank> Deref for RankedGuard<G, R> {
    type Target = G::Target;

    #[inline(always)]
    fn deref(&self) -> &G::Target {
        &self.0
    }
}

impl<G: DerefMut, R: Rank> DerefMut for RankedGuard<G, R> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut G::Target {
        &mut self.0
    }
}

#[derive(Default)]
pub(crate) struct Condvar(parking_lot::Condvar);

impl Condvar {
    pub fn wait<T, R: Rank>(&self, guard: &mut MutexGuard<'_, T, R>) {
        self.0.wait(&mut guard.0);
    }

    pub fn wait_until<T, R: Rank>(&self, guard: &mut MutexGuard<'_, T, R>, deadline: Instant) {
        self.0.wait_until(&mut guard.0, deadline);
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}
