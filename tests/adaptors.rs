//! An adaptor is safe code, so nothing that it does may free memory that queued work still uses.

use std::sync::atomic::{AtomicBool, Ordering};

use device_global::testing::{Adapted, Adaptor, Call, HostPlatform, Operation, Platform};
use device_global::{Declaration, Error, ErrorKind, Registry, Result};

/// Large enough to be unmapped when it is freed, so that a late copy crashes.
const LEN: usize = 64 << 20;

/// Enqueues a read behind a stall, gives up on it, and lets it run. Tells how the calls ended.
fn abandon_a_read(adaptor: impl Adaptor) -> Result<[Option<ErrorKind>; 2]> {
    let (native, registry) = (HostPlatform::Plain.native(1)?, Registry::new());
    let global = registry.register(Declaration::new("LARGE", LEN))?;
    let builder = native.builder()?.registry(&registry);
    let context = builder.wrap(|backend| Adapted::new(backend, adaptor)).attach()?;
    let queue = context.create_queue(0)?;
    global.address(&queue)?;
    let stall = native.stall(&queue)?;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(std::time::Duration::from_millis(100));
            drop(stall);
        });
        let read = global.read_async(&queue, 0, vec![1; LEN]).and_then(|read| read.wait());
        let ended = [read.err(), context.teardown().err()];
        Ok(ended.map(|error| error.map(|error| error.kind())))
    })
}

#[test]
fn an_adaptor_cannot_say_that_work_has_stopped() -> Result<()> {
    struct Claims(ErrorKind, AtomicBool);
    impl Adaptor for Claims {
        fn before(&self, call: &Call<'_>) -> Result<()> {
            if call.operation == Operation::BlockOn && !self.1.swap(true, Ordering::Relaxed) {
                return Err(Error::new(self.0, "it has stopped"));
            }
            Ok(())
        }
    }
    for kind in [ErrorKind::ContextLost, ErrorKind::DeviceFault] {
        assert_eq!(abandon_a_read(Claims(kind, false.into()))?, [Some(ErrorKind::Driver), None]);
    }
    Ok(())
}

#[test]
fn after_an_adaptor_has_panicked_every_call_fails() -> Result<()> {
    struct PanicsAfterCopy;
    impl Adaptor for PanicsAfterCopy {
        fn after(&self, call: &Call<'_>) {
            assert_ne!(call.operation, Operation::Copy);
        }
    }
    struct PanicsBeforeWait;
    impl Adaptor for PanicsBeforeWait {
        fn before(&self, call: &Call<'_>) -> Result<()> {
            assert_ne!(call.operation, Operation::BlockOn);
            Ok(())
        }
    }
    assert_eq!(abandon_a_read(PanicsAfterCopy)?, [Some(ErrorKind::Panicked); 2]);
    assert_eq!(abandon_a_read(PanicsBeforeWait)?, [Some(ErrorKind::Panicked); 2]);
    Ok(())
}
