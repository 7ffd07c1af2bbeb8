//! OpenCL code, with the globals that it uses.

use crate::backend::Code;
use crate::opencl::backend::{Build, locator};
use crate::{Manifest, Result, Source};

/// OpenCL C or SPIR-V for [`Context::load`](crate::Context::load), which builds it for each device.
///
/// In OpenCL C a global is a pointer at program scope, which the library fills in:
/// `global float* GAIN;`. The language is OpenCL C 3.0 or 2.0 unless the options choose one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Module {
    build: Build,
    manifest: Manifest<'static>,
}

impl Module {
    /// Starts from OpenCL C text or the bytes of SPIR-V.
    pub fn new(code: impl Into<Vec<u8>>) -> Self {
        Self { build: Build { code: code.into(), ..Build::default() }, manifest: Manifest::new() }
    }

    /// Sets the options of `clBuildProgram`.
    pub fn options(mut self, options: &str) -> Self {
        self.build.options = options.into();
        self
    }

    /// Lists the pointer `name` as the slot of a global of `size` bytes.
    pub fn global(mut self, name: &str, size: usize) -> Self {
        self.manifest = self.manifest.slot(name.to_owned(), name.to_owned(), size);
        self.variable(name)
    }

    /// Lists a program-scope variable that the host will copy to or from, as an image-scope
    /// global. Intel's drivers find one that is not listed; PoCL does not.
    pub fn variable(mut self, name: &str) -> Self {
        self.build.symbols.push(name.into());
        self
    }
}

impl Source for Module {
    fn code(&self) -> Code<'_> {
        Code::Object(&self.build)
    }

    fn manifest(&self) -> Result<Manifest<'_>> {
        Ok(self.manifest.clone())
    }
}

/// Gives a kernel to append to OpenCL C that the application builds itself, through which the
/// library finds these program-scope variables on a CPU driver that cannot, such as PoCL.
/// A [`Module`] gets one by itself.
pub fn locator<'a>(symbols: impl IntoIterator<Item = &'a str>) -> Result<String> {
    locator::source(symbols)
}
