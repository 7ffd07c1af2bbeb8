//! Any bytes as a sequence of operations, on the stepped back end and on the model.
#![no_main]

use device_global::testing::{HostPlatform, SteppedPlatform, model};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // The first step's worth of bytes picks the driver, so that the rest stay aligned.
    let Some(([kind, ..], steps)) = bytes.split_first_chunk::<16>() else { return };
    let kinds = [HostPlatform::Plain, HostPlatform::LikeCuda, HostPlatform::Minimal];
    let kind = kinds[usize::from(*kind) % kinds.len()];
    if let Err(failure) = model::check(&SteppedPlatform::new(kind), &model::steps_from_bytes(steps))
    {
        panic!("on {kind:?}, {failure}");
    }
});
