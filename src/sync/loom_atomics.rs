//! Loom's atomics, with the part of `SeqCst` that the protocols rely on.
//!
//! Loom treats a `SeqCst` access as `AcqRel`, and models only `SeqCst` fences. So a fence is put
//! between a thread's `SeqCst` write and its next `SeqCst` access. It takes both to get the fence,
//! so weakening either one is still found.

// Not every method is used on every width.
#![allow(dead_code)]

use std::cell::Cell;
use std::sync::atomic::Ordering::{self, SeqCst};

use loom::sync::atomic;

loom::thread_local!(static HAS_WRITTEN: Cell<bool> = Cell::new(false));

fn before_access(order: Ordering, writes: bool) {
    if order == SeqCst && HAS_WRITTEN.try_with(|written| written.replace(writes)).unwrap_or(true) {
        atomic::fence(SeqCst);
    }
}

macro_rules! atomics {
    ($($name:ident($type:ty): $($change:ident),*;)*) => {$(
        #[derive(Default)]
        pub(crate) struct $name(atomic::$name);

        impl $name {
            pub fn new(value: $type) -> Self {
                Self(atomic::$name::new(value))
            }

            pub fn load(&self, order: Ordering) -> $type {
                before_access(order, false);
                self.0.load(order)
            }

            pub fn store(&self, value: $type, order: Ordering) {
                before_access(order, true);
                self.0.store(value, order);
            }

            $(pub fn $change(&self, value: $type, order: Ordering) -> $type {
                before_access(order, true);
                self.0.$change(value, order)
            })*
        }
    )*};
}

atomics! {
    AtomicBool(bool): swap, fetch_or;
    AtomicU32(u32): swap, fetch_or, fetch_add, fetch_sub;
    AtomicU64(u64): swap, fetch_or, fetch_add, fetch_sub;
    AtomicUsize(usize): swap, fetch_or, fetch_add, fetch_sub;
}
