//! Looks for a library of the CUDA toolkit before cudarc does, since cudarc panics without it.

use std::sync::OnceLock;

use crate::error::{Result, error};

pub(super) struct ToolkitLibrary {
    name: &'static str,
    file_names: &'static [&'static str],
    loaded: OnceLock<Option<libloading::Library>>,
}

impl ToolkitLibrary {
    pub const fn new(name: &'static str, file_names: &'static [&'static str]) -> Self {
        Self { name, file_names, loaded: OnceLock::new() }
    }

    pub fn check_installed(&self) -> Result<()> {
        // SAFETY: this is the library that the caller has asked for.
        let open = |file_name: &&str| unsafe { libloading::Library::new(*file_name) }.ok();
        match self.loaded.get_or_init(|| self.file_names.iter().find_map(open)) {
            Some(_) => Ok(()),
            None => Err(error!(
                DriverMissing,
                "{} cannot be loaded; put the CUDA toolkit on the library path", self.name
            )),
        }
    }
}
