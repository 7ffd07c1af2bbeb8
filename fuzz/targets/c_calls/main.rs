//! Any bytes as a sequence of calls to the C interface.
//!
//! The calls keep the header's rules of ownership, and are otherwise free: any pointer may be null,
//! and names, sizes, flags and the order of releases are the fuzzer's. No call may panic, a failed
//! one leaves its output alone, and nothing is left at the end.
#![no_main]
#![allow(
    unsafe_op_in_unsafe_fn,
    clippy::undocumented_unsafe_blocks,
    reason = "all of it is a C client, whose pointers are null or live and as long as it says"
)]

mod backend;
mod callbacks;
mod client;
mod copies;
mod input;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (input, mut client) = (input::Input::new(bytes), client::Client::default());
    unsafe {
        if !input.rarely() {
            client.set_up(&input);
        }
        while !input.is_empty() {
            client.call(&input);
        }
        client.finish();
    }
});
