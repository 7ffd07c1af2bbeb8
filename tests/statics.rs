//! The `device_global!` macro.

use device_global::host::{self, Module, NativeContext};
use device_global::{ErrorKind, Placement, Queue, Registry, Result, device_global};

device_global! {
    /// Has every option.
    #[global(name("physics::STATE"), align(2048))]
    #[global(placement(Placement::PinnedHost))]
    pub static STATE: [f64; 2] = [0.5, -1.0];
    static RESULT: u32 as ReadOnly = 6 * 7;
    #[global(image_scope)]
    static PLAIN: u16;
    static TOO_LARGE_FOR_A_STACK: [u8; 64 << 20];
    #[cfg(any())]
    static COMPILED_OUT: NoSuchType;
}

mod one {
    device_global::device_global! {
        pub static CLASH: u32 = 1;
        #[global(shared)]
        pub static COMMON: u32 = 3;
    }
}

mod other {
    device_global::device_global! {
        pub static CLASH: u32 = 2;
        #[global(shared)]
        pub static COMMON: u32 = 3;
    }
}

fn queue() -> Result<Queue> {
    host::attach(&NativeContext::new(1))?.create_queue(0)
}

#[test]
fn options_reach_the_instance() -> Result<()> {
    let queue = queue()?;
    assert_eq!((STATE.read(&queue)?, queue.resolve("physics::STATE")? % 2048), ([0.5, -1.0], 0));
    assert_eq!(queue.context().report()?.instances[0].placement, Placement::PinnedHost);
    let _image = queue.context().load(Module::new().variable("PLAIN", 9_u16.to_ne_bytes()))?;
    assert_eq!(PLAIN.read(&queue)?, 9);
    Ok(())
}

#[test]
fn an_untyped_handle_checks_access_at_run_time() -> Result<()> {
    let (queue, untyped) = (queue()?, Registry::global().find_by_address(&RESULT)?);
    assert_eq!(untyped.write(&queue, &[0; 4]).unwrap_err().kind(), ErrorKind::AccessDenied);
    assert_eq!(RESULT.read(&queue)?, 42);
    for handle in [&untyped, &Registry::global().find("RESULT")?] {
        assert_eq!(
            Registry::global().unregister(handle).unwrap_err().kind(),
            ErrorKind::InvalidArgument
        );
    }
    Ok(())
}

#[test]
fn a_value_need_not_fit_the_stack() -> Result<()> {
    let queue = queue()?;
    let mut value: Box<[u8; 64 << 20]> = device_global::bytemuck::zeroed_box();
    value[12345] = 7;
    TOO_LARGE_FOR_A_STACK.write(&queue, &value)?;
    value[12345] = 0;
    TOO_LARGE_FOR_A_STACK.read_into(&queue, &mut value)?;
    assert_eq!(value[12345], 7);
    Ok(())
}

#[test]
fn equal_names_are_an_error_for_both_unless_shared() -> Result<()> {
    let queue = queue()?;
    let image = queue.context().load(Module::new().global("CLASH", 4));
    for error in [
        one::CLASH.read(&queue).unwrap_err(),
        other::CLASH.read(&queue).unwrap_err(),
        image.unwrap_err(),
    ] {
        assert_eq!((error.kind(), error.global()), (ErrorKind::Duplicate, Some("CLASH")));
    }
    one::COMMON.write(&queue, &8)?;
    assert_eq!(other::COMMON.read(&queue)?, 8);
    Ok(())
}
