//! The lock order. A thread takes locks only downwards in this list, which debug builds check.

#![cfg_attr(any(device_global_shuttle, device_global_loom), allow(dead_code))]

use std::cell::Cell;
use std::marker::PhantomData;

pub(crate) trait Rank: 'static {
    const LEVEL: Level;
}

macro_rules! ranks {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(crate) enum Level {
            $($name,)*
        }
        const LEVELS: &[Level] = &[$(Level::$name,)*];
        $(
            $(#[$doc])*
            pub(crate) enum $name {}
            impl Rank for $name {
                const LEVEL: Level = Level::$name;
            }
        )*
    };
}

ranks! {
    /// Held while a context waits for its calls and its device, and then releases resources.
    Reclaim,
    Drain,
    /// The only rank of which a thread holds several, in the order of their entries' addresses.
    /// The closure of an exclusive use runs under it.
    Hazard,
    KnownQueues,
    CopyLog,
    Images,
    Variables,
    Binding,
    Instances,
    /// Held while a constant's replicas are listed and written.
    Constant,
    /// `dpcpp::Globals`, which registers under its lock.
    Dpcpp,
    Registry,
    QueuePool,
    Completions,
    Staging,
    Memory,
    Events,
    HandleSlots,
    /// No other lock is taken under these.
    Leaf,
}

std::thread_local! {
    static HELD_COUNTS: [Cell<u32>; LEVELS.len()] = const { [const { Cell::new(0) }; _] };
}

/// Records that this thread holds a lock of rank `R`.
pub(super) struct HeldRank<R: Rank>(PhantomData<*const R>);

impl<R: Rank> HeldRank<R> {
    /// # Panics
    /// In debug builds, if blocking on this rank now would break the order.
    #[inline(always)]
    #[track_caller]
    pub fn acquire() -> Self {
        if cfg!(debug_assertions) {
            let first_forbidden = R::LEVEL as usize + usize::from(R::LEVEL == Level::Hazard);
            let is_held =
                |level: &&Level| HELD_COUNTS.with(|held| held[**level as usize].get() > 0);
            if let Some(held) = LEVELS[first_forbidden..].iter().find(is_held) {
                panic!("a lock of rank {:?} is taken under one of rank {held:?}", R::LEVEL);
            }
        }
        Self::acquire_unordered()
    }

    /// For `try_lock`, which cannot deadlock.
    #[inline(always)]
    pub fn acquire_unordered() -> Self {
        if cfg!(debug_assertions) {
            HELD_COUNTS.with(|held| held[R::LEVEL as usize].update(|count| count + 1));
        }
        Self(PhantomData)
    }
}

impl<R: Rank> Drop for HeldRank<R> {
    #[inline(always)]
    fn drop(&mut self) {
        if cfg!(debug_assertions) {
            HELD_COUNTS.with(|held| held[R::LEVEL as usize].update(|count| count - 1));
        }
    }
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;

    #[test]
    #[should_panic = "a lock of rank Images is taken under one of rank Memory"]
    fn panics_on_lock_taken_out_of_order() {
        let _hazards = [HeldRank::<Hazard>::acquire(), HeldRank::acquire()];
        drop(HeldRank::<Events>::acquire());
        let _memory = HeldRank::<Memory>::acquire();
        HeldRank::<Images>::acquire();
    }
}
