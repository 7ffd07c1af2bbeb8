//! Any bytes as DPC++'s properties, in a file and in memory, and as one of its host objects.
#![no_main]

use std::alloc::{Layout, alloc_zeroed, dealloc};

use device_global::dpcpp::{Globals, Properties};
use device_global::testing::{HostPlatform, Platform, SteppedPlatform};
use device_global::{ErrorKind, Registry};

const SETS: [&str; 3] = ["SYCL/device globals", "SYCL/program metadata", "SYCL/other"];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let (Ok(parsed), Ok(text)) = (Properties::parse(bytes), str::from_utf8(bytes)) {
        let as_saved = format!("\u{feff}{}\0", text.replace('\n', "\r\n"));
        assert_eq!(Properties::parse(as_saved).unwrap(), parsed);
    }
    memory_and_text_agree(bytes);
    if let [shift, stated, value @ ..] = bytes {
        an_object_gives_its_own_value_or_none(1 << (shift % 10), stated % 2 == 1, value);
    }
});

/// Reads the bytes as `set, name, NUL, length, payload`, again and again.
fn memory_and_text_agree(mut bytes: &[u8]) {
    let (mut properties, mut text) = (Vec::new(), String::new());
    while let [set, rest @ ..] = bytes
        && let Some(Ok(name)) = rest.split(|&byte| byte == 0).next().map(str::from_utf8)
        && let Some([len, rest @ ..]) = rest.get(name.len() + 1..)
        && let Some((payload, rest)) = rest.split_at_checked(usize::from(*len))
    {
        let (set, value) = (SETS[usize::from(*set) % SETS.len()], byte_array(payload));
        text += &format!("[{set}]\n{name}=2|{}\n", base64(&value));
        properties.push((set, name, value));
        bytes = rest;
    }
    let parsed = Properties::from_values(
        properties.iter().map(|(set, name, value)| (*set, *name, &value[..])),
    );
    let fits_a_line = |name: &str| name.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'=');
    if properties.iter().all(|(_, name, _)| fits_a_line(name)) {
        assert_eq!(Properties::parse(text).ok(), parsed.ok());
    }
}

fn byte_array(payload: &[u8]) -> Vec<u8> {
    [&(8 * payload.len() as u64).to_le_bytes(), payload].concat()
}

/// LLVM's variety, low bits first.
fn base64(bytes: &[u8]) -> String {
    let alphabet: Vec<_> =
        ('A'..='Z').chain('a'..='z').chain('0'..='9').chain(['+', '/']).collect();
    let bit = |at: usize| bytes.get(at / 8).map_or(0, |byte| usize::from(byte >> (at % 8) & 1));
    let digit = |first| alphabet[(0..6).map(|place| bit(first + place) << place).sum::<usize>()];
    (0..8 * bytes.len()).step_by(6).map(digit).collect()
}

/// The object is allocated exactly, so that the sanitizer sees a read past it.
fn an_object_gives_its_own_value_or_none(alignment: usize, is_stated: bool, value: &[u8]) {
    let value = &value[..value.len() / alignment * alignment];
    if value.is_empty() {
        return;
    }
    let offset = alignment.max(8);
    let layout = Layout::from_size_align(offset + value.len(), offset).unwrap();
    let shape = byte_array(&(value.len() as u64).to_le_bytes());
    let registry = Registry::new();
    let globals = Globals::new(&registry);
    globals.add_image(&Properties::from_values([(SETS[0], "id", &shape[..])]).unwrap()).unwrap();

    // SAFETY: the object is laid out as DPC++ does, and is freed after it has been removed.
    let found = unsafe {
        let object = alloc_zeroed(layout);
        object.add(offset).copy_from(value.as_ptr(), value.len());
        globals.add(object.cast(), "id", is_stated.then_some(alignment)).unwrap();
        let found = globals.find(object.cast()).and_then(|global| {
            let native = SteppedPlatform::new(HostPlatform::Plain).native(1)?;
            let context = native.builder()?.registry(&registry).attach()?;
            let _teardown = context.teardown_on_drop();
            global.read_vec(&context.create_queue(0)?)
        });
        globals.remove(object.cast()).unwrap();
        dealloc(object, layout);
        found
    };
    match found {
        Ok(found) => assert_eq!(found, value),
        Err(error) => assert!(!is_stated && error.kind() == ErrorKind::Undeclared, "{error}"),
    }
}
