//! The C interface. `scripts/c-header` turns this directory into `include/device_global.h`, so the
//! doc comments here are the header's, and `preamble.h` states the rules that all functions share.
//!
//! Each function is a thin translation: `pointers` checks what C passed, `boundary` turns errors
//! and panics into a status, and the Rust interface does the work.

#![allow(non_camel_case_types, reason = "the names are C's")]
#![allow(
    clippy::missing_safety_doc,
    clippy::undocumented_unsafe_blocks,
    reason = "every function and block rests on the caller keeping the rules of `preamble.h`; \
              a block that needs more says so"
)]

// The header keeps this order.
pub mod status;

pub mod errors;

pub mod handles;

pub mod release;

pub mod registry;

pub mod context;

pub mod queue;

pub mod image;

pub mod launch;

pub mod sections;

pub mod copies;

pub mod wait_lists;

pub mod state;

pub mod cache;

pub mod table;

pub mod embedder;

pub mod host;

pub mod dpcpp;

pub mod programs;

#[cfg(feature = "opencl")]
pub mod opencl;

mod boundary;
/// cbindgen:ignore
#[cfg(target_os = "linux")]
mod cuda_runtime;
mod messages;
mod pointers;
