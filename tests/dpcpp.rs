//! DPC++'s host registration and image properties, on the host back end. `tests/sycl` runs what
//! the real compiler emits.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each object is as its properties say")]

#[cfg(feature = "capi")]
#[path = "dpcpp/c_functions.rs"]
mod c_functions;
#[path = "dpcpp/libraries.rs"]
mod libraries;
#[path = "dpcpp/sizeless.rs"]
mod sizeless;

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use device_global::dpcpp::{Globals, Properties};
use device_global::host::Module;
use device_global::testing::HostPlatform;
use device_global::testing::fixture::{Fixture, assert_error};
use device_global::{ErrorKind, Registry, Result};
use proptest::prelude::*;

const GLOBALS: &str = "SYCL/device globals";
const METADATA: &str = "SYCL/program metadata";

/// A `device_global<T>` that is not image-scope.
#[repr(C)]
struct Object<T>(usize, T);

/// Puts an object at an address that says nothing of its value's alignment.
#[repr(C, align(4096))]
struct PageAligned<T>(T);

#[repr(C, align(64))]
struct Wide([u32; 16]);

fn address<T>(object: &T) -> *const c_void {
    std::ptr::from_ref(object).cast()
}

fn byte_array(payload: &[u8]) -> Vec<u8> {
    [&(8 * payload.len() as u64).to_le_bytes(), payload].concat()
}

fn shape(size: u32, image_scope: bool) -> Vec<u8> {
    byte_array(&[size.to_le_bytes(), u32::from(image_scope).to_le_bytes()].concat())
}

fn listing(id: &str, size: usize) -> Result<Properties> {
    Properties::from_values([(GLOBALS, id, &*shape(size as u32, false))])
}

/// A module whose symbol has the size of DPC++'s object.
fn module(id: &str, object_size: usize) -> Module {
    Module::new().variable(id, vec![0; object_size])
}

fn attach() -> Result<(Fixture, Globals)> {
    let fixture = Fixture::new(&HostPlatform::Plain)?;
    let globals = Globals::new(&fixture.registry);
    Ok((fixture, globals))
}

fn read_value<T>(fixture: &Fixture, globals: &Globals, object: &T) -> Result<Vec<u8>> {
    globals.find(address(object))?.read_vec(&fixture.queue)
}

/// The values are written out, so that the decoder is not checked against its own inverse.
const PROP_FILE: &str = "\
[SYCL/program metadata]
_Z3img@global_id_mapping=2|YAAAAAAAAAQatdG
kernel@reqd_work_group_size=1|64
[SYCL/misc properties]
optLevel=1|2
[SYCL/device globals]
_Z4wide=2|ABAAAAAAAAAQAAAAAAAAAA
_Z3img=2|ABAAAAAAAAABAAAABAAAAA
";

#[test]
fn text_and_binary_properties_say_the_same() -> Result<()> {
    let (wide, img, symbol) = (shape(64, false), shape(4, true), byte_array(b"img"));
    let binary = Properties::from_values([
        (GLOBALS, "_Z4wide", &*wide),
        ("SYCL/misc properties", "optLevel", &[]),
        (GLOBALS, "_Z3img", &img),
        (METADATA, "_Z3img@global_id_mapping", &symbol),
    ])?;
    let listed: Vec<_> =
        binary.manifest().globals().map(|(id, size)| (id.to_owned(), size)).collect();
    assert_eq!(listed, [("_Z4wide".into(), Some(64)), ("_Z3img".into(), Some(4))]);
    let saved_on_windows = format!("\u{feff}{}\r\n\0", PROP_FILE.replace('\n', "\r\n"));
    for text in [PROP_FILE, PROP_FILE.trim_end(), &saved_on_windows] {
        assert_eq!(Properties::parse(text)?, binary);
    }
    Ok(())
}

#[test]
fn a_mapped_symbol_is_found_under_its_id() -> Result<()> {
    let ((fixture, globals), object) = (attach()?, 0_u32);
    unsafe { globals.add(address(&object), "_Z3img", None)? };
    let code = module("_Z4wide", 128).variable("img", 9_u32.to_ne_bytes());
    let _image = globals.load(&fixture.context, code, &Properties::parse(PROP_FILE)?)?;
    assert_eq!(read_value(&fixture, &globals, &object)?, 9_u32.to_ne_bytes());
    Ok(())
}

#[test]
fn malformed_properties_are_refused_by_name() {
    let good = shape(4, false);
    let cases = [
        (vec![], "too short"),
        (good[..15].to_vec(), "states 64 bits but has 56"),
        ([&good[..], &[0]].concat(), "states 64 bits but has 72"),
        ([&[0xff; 8], &good[8..]].concat(), "bits"),
        (byte_array(&[4, 0, 0, 0]), "not a size and a flag"),
        (shape(0, false), "size is 0"),
    ];
    for (value, cause) in cases {
        let read = Properties::from_values([(GLOBALS, "gain", &*value)]);
        assert_error(read, ErrorKind::MalformedImage, &["gain", GLOBALS, cause]);
    }
    let cases = [
        ("gain=1|4", "not a byte array"),
        ("gain=2|ABAAAAAAAAAB*AAAAAAAAA", "not base64"),
        ("gain=2|ABAAAAAAAAABAAAAAAAAAA==", "not base64"),
        ("gain=2|ABAAAAAAAAABAAAAAAAAA", "not base64"),
        ("gain=2|ABAAAAAAAAABAAAAAAAAAA\ngain=2|ABAAAAAAAAABAAAAAAAAAA", "twice"),
        ("gain", "line 2"),
        ("[SYCL/program metadata]\ngain@global_id_mapping=2|YAAAAAAAAAQatdG", "does not list"),
        ("[SYCL/program metadata]\ngain@global_id_mapping=2|AAAAAAAAAAA", "empty"),
    ];
    for (lines, cause) in cases {
        let read = Properties::parse(format!("[{GLOBALS}]\n{lines}"));
        assert_error(read, ErrorKind::MalformedImage, &["gain", cause]);
    }
    let one_symbol = format!("{PROP_FILE}img=2|ABAAAAAAAAABAAAAAAAAAA");
    assert_error(Properties::parse(one_symbol), ErrorKind::MalformedImage, &["symbol \"img\""]);
    assert_error(Properties::parse("gain=1|4"), ErrorKind::MalformedImage, &["line 1"]);
    assert_error(Properties::parse(b"\xff\xfe[\0"), ErrorKind::MalformedImage, &["UTF-8"]);
}

#[test]
fn registers_host_and_image_in_either_order() -> Result<()> {
    let ((fixture, globals), first, second) = (attach()?, Object(0, 5_u32), Object(0, 6_u32));
    unsafe { globals.add(address(&first), "first", None)? };
    assert_error(
        read_value(&fixture, &globals, &first),
        ErrorKind::Undeclared,
        &["first", "no image lists it"],
    );
    globals.add_image(&listing("first", 4)?)?;
    globals.add_image(&listing("second", 4)?)?;
    assert_error(read_value(&fixture, &globals, &second), ErrorKind::NotFound, &[]);
    // Each file that sees an inline variable registers it.
    for _ in 0..2 {
        unsafe { globals.add(address(&second), "second", None)? };
    }
    assert_eq!(
        [read_value(&fixture, &globals, &first)?, read_value(&fixture, &globals, &second)?],
        [5, 6].map(u32::to_ne_bytes)
    );
    assert_error(globals.add_image(&listing("first", 8)?), ErrorKind::Mismatch, &["first"]);
    let renamed = unsafe { globals.add(address(&first), "other", None) };
    assert_error(renamed, ErrorKind::Duplicate, &["first", "other"]);
    Ok(())
}

/// Zeroed first, as a static's padding is.
fn wide_object() -> Box<PageAligned<[u32; 32]>> {
    assert_eq!(size_of::<Object<Wide>>(), 128);
    Box::new(PageAligned(std::array::from_fn(|word| u32::from(word == 16))))
}

#[test]
fn an_over_aligned_value_waits_for_its_offset() -> Result<()> {
    let (object, properties) = (wide_object(), listing("wide", 64)?);
    let expected = [&1_u32.to_ne_bytes()[..], &[0; 60]].concat();
    for is_stated in [false, true] {
        let (fixture, globals) = attach()?;
        unsafe { globals.add(address(&*object), "wide", None)? };
        globals.add_image(&properties)?;
        assert_error(
            read_value(&fixture, &globals, &*object),
            ErrorKind::Undeclared,
            &["wide", "state its alignment"],
        );
        match is_stated {
            true => unsafe { globals.add(address(&*object), "wide", Some(64))? },
            false => drop(globals.load(&fixture.context, module("wide", 128), &properties)?),
        }
        assert_eq!(read_value(&fixture, &globals, &*object)?, expected);
        assert_eq!(fixture.queue.resolve("wide")? % 64, 0);
    }
    Ok(())
}

#[test]
fn an_offset_that_cannot_be_is_refused_and_loses_nothing() -> Result<()> {
    let (object, (fixture, globals), properties) = (wide_object(), attach()?, listing("wide", 64)?);
    globals.add_image(&properties)?;
    let add = |alignment| unsafe { globals.add(address(&*object), "wide", alignment) };
    assert_error(add(Some(128)), ErrorKind::Mismatch, &["wide", "byte 128"]);
    assert_error(add(Some(24)), ErrorKind::InvalidArgument, &["wide"]);
    add(None)?;
    for object_size in [8, 100, 256] {
        let loaded = globals.load(&fixture.context, module("wide", object_size), &properties);
        assert_error(loaded, ErrorKind::Mismatch, &["wide", "symbol's size"]);
    }
    add(Some(64))?;
    assert_eq!(read_value(&fixture, &globals, &*object)?[0], 1);
    Ok(())
}

#[test]
fn initial_value_is_read_after_dynamic_initialisers() -> Result<()> {
    for drops_globals in [false, true] {
        let ((fixture, globals), object) = (attach()?, Object(0, AtomicU32::new(0)));
        let _image = globals.load(&fixture.context, module("x", 16), &listing("x", 4)?)?;
        unsafe { globals.add(address(&object), "x", None)? };
        let global = fixture.registry.find_by_address(&object)?.cast::<u32>()?;
        object.1.store(42, Relaxed);
        if drops_globals {
            drop(globals);
            object.1.store(1, Relaxed);
        }
        assert_eq!(global.read(&fixture.queue)?, 42);
    }
    Ok(())
}

#[test]
fn adds_of_one_object_are_counted() -> Result<()> {
    let ((fixture, globals), object) = (attach()?, Object(0, 5_u8));
    globals.add_image(&listing("x", 1)?)?;
    (0..2).try_for_each(|_| unsafe { globals.add(address(&object), "x", None) })?;
    globals.find(address(&object))?.write(&fixture.queue, &[6])?;
    globals.remove(address(&object))?;
    assert_eq!(read_value(&fixture, &globals, &object)?, [6]);
    globals.remove(address(&object))?;
    assert_error(globals.find(address(&object)), ErrorKind::NotFound, &[]);
    Ok(())
}

#[test]
fn a_plugin_shares_a_global_and_can_be_reloaded() -> Result<()> {
    let ((fixture, globals), program) = (attach()?, Object(0, 5_u8));
    let (shared, own) = (listing("shared", 1)?, listing("own", 1)?);
    unsafe { globals.add(address(&program), "shared", None)? };
    for round in 0..3 {
        let plugin = Box::new([Object(0, 5_u8), Object(0, round)]);
        let image = globals.load(&fixture.context, module("own", 16), &own)?;
        globals.add_image(&shared)?;
        unsafe { globals.add(address(&plugin[0]), "shared", None)? };
        unsafe { globals.add(address(&plugin[1]), "own", None)? };
        assert_eq!(
            [
                read_value(&fixture, &globals, &plugin[0])?,
                read_value(&fixture, &globals, &plugin[1])?
            ],
            [[5 + round], [round]]
        );
        globals.find(address(&plugin[0]))?.write(&fixture.queue, &[6 + round])?;

        assert_error(globals.remove(address(&plugin[1])), ErrorKind::InUse, &["own"]);
        image.unload()?;
        plugin.iter().try_for_each(|object| globals.remove(address(object)))?;
        assert_error(globals.remove(address(&plugin[1])), ErrorKind::NotFound, &[]);
    }
    assert_eq!(read_value(&fixture, &globals, &program)?, [8]);
    Ok(())
}

#[test]
fn an_object_that_differs_does_not_hold_up_a_later_one() -> Result<()> {
    let ((fixture, globals), objects) = (attach()?, [5_u8, 6, 5].map(|value| Object(0, value)));
    let add = |index: usize| unsafe { globals.add(address(&objects[index]), "x", None) };
    add(0).and(add(1))?;
    assert_error(globals.add_image(&listing("x", 1)?), ErrorKind::Mismatch, &["x"]);
    add(2).and(add(0))?;
    assert_eq!(read_value(&fixture, &globals, &objects[2])?, [5]);
    assert_error(read_value(&fixture, &globals, &objects[1]), ErrorKind::Mismatch, &["x"]);
    assert_error(add(1), ErrorKind::Mismatch, &["x"]);
    Ok(())
}

#[test]
fn an_object_that_is_removed_while_its_image_arrives_stays_removed() -> Result<()> {
    let (registry, object, properties) = (Registry::new(), Object(0, 5_u8), listing("x", 1)?);
    let (globals, done) = (Globals::new(&registry), AtomicBool::new(false));
    let add_and_remove = |_| {
        unsafe { globals.add(address(&object), "x", None)? };
        globals.remove(address(&object))
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                drop(globals.add_image(&properties));
            }
        });
        let result = (0..20_000).try_for_each(add_and_remove);
        done.store(true, Relaxed);
        result
    })?;
    assert_error(registry.find_by_address(&object), ErrorKind::NotFound, &[]);
    Ok(())
}

proptest! {
    #[test]
    fn an_initial_value_is_right_or_refused_and_never_shifted(
        alignment in (0..8_u32).prop_map(|power| 1_usize << power),
        elements in 1..6_usize,
        place in 0..8_usize,
        leading_zeros in 0..300_usize,
    ) {
        // What surrounds the object is not zeros, so a read beyond it shows.
        let mut memory = Box::new(PageAligned([0xee_u8; 4096]));
        let ((fixture, globals), size, offset) = (attach()?, alignment * elements, alignment.max(8));
        let value: Vec<_> = (0..size).map(|at| if at < leading_zeros { 0 } else { at as u8 | 1 }).collect();
        let object = &mut memory.0[place * offset..][..(offset + size).next_multiple_of(offset)];
        object.fill(0);
        object[offset..][..size].copy_from_slice(&value);

        let (properties, object) = (listing("x", size)?, &*object);
        unsafe { globals.add(object.as_ptr().cast(), "x", None)? };
        globals.add_image(&properties)?;
        let read = || globals.find(object.as_ptr().cast())?.read_vec(&fixture.queue);
        match read() {
            Ok(early) => prop_assert_eq!(&early, &value),
            Err(error) => prop_assert!(error.kind() == ErrorKind::Undeclared && size % 16 == 0),
        }
        globals.load(&fixture.context, module("x", object.len()), &properties)?;
        prop_assert_eq!(read()?, value);
    }
}
