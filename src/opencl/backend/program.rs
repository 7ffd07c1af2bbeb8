//! A module: one `cl_program` for each device.
//!
//! PoCL's sub-devices share the variables of one program, and a shared slot would send one
//! device's kernels to another's instance. So the library builds a program for each.

use std::ffi::{CStr, CString};
use std::ptr::null;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use hashbrown::HashMap;
use opencl_sys::*;
use parking_lot::Mutex;

use super::api::{self, Id, VARIABLE_POINTER, call, create};
use super::context_api::ContextApi;
use super::kernel::Kernel;
use super::locator::{self, Symbols};
use crate::backend::Symbol;
use crate::error::error;
use crate::{Error, Result, limits};

const SPIRV_MAGIC: u32 = 0x0723_0203;
const SPIRV_HEADER_WORDS: usize = 5;

/// Code to build.
#[derive(Clone, Copy)]
pub(crate) struct Recipe<'a> {
    /// OpenCL C or SPIR-V.
    pub code: &'a [u8],
    pub options: &'a str,
    /// The program-scope variables that a driver may need help to find, if they are known.
    pub symbols: Option<&'a [String]>,
}

pub(crate) struct Program {
    calls: Arc<ContextApi>,
    /// By device.
    pub handles: Vec<Id>,
    /// By device, if the locator has run.
    located: Vec<Symbols>,
    kernels: Mutex<HashMap<CString, Arc<Kernel>>>,
    /// For `Constants::notice`.
    pub(super) writable_page: AtomicU64,
}

impl Program {
    fn new(calls: &Arc<ContextApi>) -> Self {
        let (handles, located, kernels, writable_page) = Default::default();
        Self { calls: calls.clone(), handles, located, kernels, writable_page }
    }

    pub(super) fn build(calls: &Arc<ContextApi>, recipe: Recipe<'_>) -> Result<Self> {
        limits::check("the size of the image", recipe.code.len(), limits::MAX_IMAGE_BYTES)?;
        let is_spirv = recipe.code.starts_with(&SPIRV_MAGIC.to_ne_bytes());
        let source = match is_spirv {
            true => check_spirv(recipe.code).map(|()| None)?,
            false => Some(source_of(calls, recipe)?),
        };
        let ContextApi { api, context, devices, .. } = &**calls;
        let mut program = Self::new(calls);
        for (index, &device) in devices.iter().enumerate() {
            // SAFETY: the context and its devices are live, and each text has its length.
            unsafe {
                let code = recipe.code;
                let handle = match &source {
                    Some(text) => {
                        create!(
                            api,
                            clCreateProgramWithSource(*context, 1, &text.as_ptr(), &text.len())
                        )
                    }
                    None => {
                        create!(api, clCreateProgramWithIL(*context, code.as_ptr(), code.len()))
                    }
                }?;
                program.handles.push(handle);
                let options = options_for(calls, device, recipe.options, is_spirv)?;
                call!(api, clBuildProgram(handle, 1, &device, options.as_ptr(), null(), null()))
                    .map_err(|error| with_log(calls, handle, device, &error).on_device(index))?;
            }
        }
        // Only a locator that the library wrote is run.
        if source.is_some() && recipe.symbols.is_some() { program.locate() } else { Ok(program) }
    }

    /// Retains the application's programs.
    ///
    /// # Safety
    /// The programs are live.
    pub(super) unsafe fn adopt(calls: &Arc<ContextApi>, handles: &[Id]) -> Result<Self> {
        let ContextApi { api, context, devices, .. } = &**calls;
        if handles.len() != 1 && handles.len() != devices.len() {
            let (given, count) = (handles.len(), devices.len());
            return Err(error!(InvalidArgument, "{given} programs do not fit {count} devices"));
        }
        let mut program = Self::new(calls);
        for &handle in handles.iter().cycle().take(devices.len()) {
            // SAFETY: the caller's promise.
            unsafe {
                if *context != api::value(api.clGetProgramInfo, handle, CL_PROGRAM_CONTEXT)? {
                    return Err(error!(WrongContext, "the program belongs to another context"));
                }
                call!(api, clRetainProgram(handle))?;
            }
            program.handles.push(handle);
        }
        program.locate()
    }

    /// Runs the locator now, because a later look-up must not wait for the device.
    fn locate(mut self) -> Result<Self> {
        // Copies treat what it finds as host addresses, which holds only on a CPU.
        if self.calls.variable_pointer.is_some() || !self.calls.is_cpu {
            return Ok(self);
        }
        let Some(kernel) = self.kernel(locator::KERNEL)? else { return Ok(self) };
        let mut addresses = hashbrown::HashSet::new();
        for device in 0..self.handles.len() {
            let symbols = locator::run(&self.calls, &kernel, device)?;
            let lowest = symbols.values().map(|symbol| symbol.address).min();
            if lowest.is_some_and(|address| !addresses.insert(address)) {
                return Err(error!(
                    Unsupported,
                    "this driver's devices share a program's variables; give one program for each"
                ));
            }
            self.located.push(symbols);
        }
        Ok(self)
    }

    pub(super) fn symbol(&self, device: usize, name: &CStr) -> Result<Option<Symbol>> {
        if let Some(symbols) = self.located.get(device) {
            return Ok(symbols.get(name.to_bytes()).copied());
        }
        let function = VARIABLE_POINTER.to_str().unwrap_or_default();
        let find = self.calls.variable_pointer.ok_or_else(|| {
            let help =
                if self.calls.is_cpu { ", and the program has no locator kernel" } else { "" };
            error!(Unsupported, "the OpenCL platform lacks {function}{help}")
        })?;
        let (program, device, mut size, mut address) =
            (self.handles[device], self.calls.devices[device], 0, 0);
        // SAFETY: the program and the device are live.
        match unsafe { find(device, program, name.as_ptr(), &mut size, &mut address) } {
            // Intel's CPU and GPU drivers report an absent name differently.
            CL_INVALID_ARG_VALUE | CL_INVALID_VALUE => Ok(None),
            status => {
                api::check(function, status).map(|()| Some(Symbol { address, size: Some(size) }))
            }
        }
    }

    /// Finds a kernel, which then lives as long as the program.
    pub(super) fn kernel(&self, name: &CStr) -> Result<Option<Arc<Kernel>>> {
        let mut kernels = self.kernels.lock();
        if !kernels.contains_key(name) {
            // SAFETY: we hold the programs.
            let found = unsafe { Kernel::find(&self.calls, &self.handles, name)? };
            kernels.extend(found.map(|found| (name.into(), Arc::new(found))));
        }
        Ok(kernels.get(name).cloned())
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.kernels.get_mut().clear();
        for &handle in &self.handles {
            // SAFETY: we hold a reference for each entry.
            unsafe { (self.calls.api.clReleaseProgram)(handle) };
        }
    }
}

fn source_of(calls: &ContextApi, recipe: Recipe<'_>) -> Result<String> {
    let text = std::str::from_utf8(recipe.code).map(|text| text.trim_end_matches('\0'));
    let text = text.ok().filter(|text| !text.contains('\0') && !text.is_empty());
    let text = text.ok_or_else(|| error!(MalformedImage, "it is neither OpenCL C nor SPIR-V"))?;
    // Made on every driver, so that the same names are refused on all.
    let locator = recipe.symbols.map(|symbols| locator::source(symbols.iter().map(String::as_str)));
    let locator = locator.transpose()?.unwrap_or_default();
    Ok([text, if calls.variable_pointer.is_some() { "" } else { &locator }].concat())
}

/// Drivers trust the lengths in SPIR-V, so a cut file must not reach them.
fn check_spirv(code: &[u8]) -> Result<()> {
    const FUNCTION: u32 = 54;
    const FUNCTION_END: u32 = 56;
    let (words, rest) = code.as_chunks::<4>();
    let (mut position, mut in_function) = (SPIRV_HEADER_WORDS, false);
    while let Some(word) = words.get(position).map(|&word| u32::from_ne_bytes(word)) {
        if word >> 16 == 0 {
            break;
        }
        in_function = (in_function || word & 0xffff == FUNCTION) && word & 0xffff != FUNCTION_END;
        position += word as usize >> 16;
    }
    if position != words.len() || position == SPIRV_HEADER_WORDS || in_function || !rest.is_empty()
    {
        return Err(error!(MalformedImage, "the SPIR-V is cut short or has a broken instruction"));
    }
    Ok(())
}

/// OpenCL C 1.2, the drivers' default, has no program-scope variables.
pub(super) unsafe fn options_for(
    calls: &ContextApi,
    device: Id,
    given: &str,
    is_spirv: bool,
) -> Result<CString> {
    // SAFETY: the caller passes a live device.
    let version = unsafe { api::list(calls.api.clGetDeviceInfo, device, CL_DEVICE_VERSION)? };
    let language = match is_spirv || given.contains("-cl-std=") {
        true => "",
        false if version.starts_with(b"OpenCL 2.") => "-cl-std=CL2.0 ",
        false => "-cl-std=CL3.0 ",
    };
    // Intel's GPU compiler hides a program's variables without it, and the CPU compiler refuses it.
    let exports_variables = calls.variable_pointer.is_some() && !calls.is_cpu;
    let exports = if exports_variables { "-cl-take-global-address " } else { "" };
    CString::new([language, exports, given].concat())
        .map_err(|_| error!(InvalidArgument, "the build options hold a NUL"))
}

unsafe fn with_log(calls: &ContextApi, program: Id, device: Id, error: &Error) -> Error {
    // SAFETY: the caller passes a live program and device.
    let log = api::sized(|size, to, needed| unsafe {
        (calls.api.clGetProgramBuildInfo)(program, device, CL_PROGRAM_BUILD_LOG, size, to, needed)
    });
    let log = api::text(&log.unwrap_or_default());
    Error::new(error.kind(), format!("{error}\n{log}").trim_end())
        .with_driver_code(error.driver_code().unwrap_or_default())
}
