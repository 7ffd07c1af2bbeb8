//! Discovery of an image's globals, in every form that images come in.

mod compiled;
#[path = "../support/compiler.rs"]
mod compiler;
#[cfg(unix)]
mod generated;
mod header;
mod ptx;

use device_global::{ErrorKind, Manifest};

type Globals = Vec<(String, Option<usize>)>;

/// The globals of an image, by name.
fn discover(image: &(impl AsRef<[u8]> + ?Sized)) -> Globals {
    let manifest = Manifest::discover(image).unwrap();
    let mut globals: Globals = manifest.globals().map(|(name, size)| (name.into(), size)).collect();
    globals.sort();
    globals
}

fn sized(globals: &[(&str, usize)]) -> Globals {
    let mut globals: Globals =
        globals.iter().map(|&(name, size)| (name.into(), Some(size))).collect();
    globals.sort();
    globals
}

#[track_caller]
fn assert_refused(image: &(impl AsRef<[u8]> + ?Sized), kind: ErrorKind, words: &str) {
    let error = Manifest::discover(image).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}
