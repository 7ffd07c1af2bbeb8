//! Races in the real library, under every schedule that a model checker tries.
//!
//! It is built only for a checker; see docs/testing.md.
#![cfg(any(device_global_shuttle, device_global_loom))]

mod checker;
mod handles;
#[cfg(device_global_shuttle)]
mod teardown;
#[cfg(device_global_shuttle)]
mod uses;
#[cfg_attr(device_global_loom, expect(dead_code))]
mod world;
