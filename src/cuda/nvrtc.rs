//! Compiles CUDA C++ with NVRTC.

use std::ffi::{CStr, CString, c_char};
use std::mem::DropGuard;
use std::ptr::null_mut;

use cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};

use super::declarations::generate_header;
use super::toolkit::ToolkitLibrary;
use crate::error::{Error, ErrorKind, Result, allocate_zeroed, catch_panic, error};
use crate::format;
use crate::registry::Registry;

const HEADER: &str = concat!(include_str!("../../include/device_global.cuh"), "\0");
const NOT_GENERATED: &str = "#error the declarations cannot be generated\n";

static NVRTC: ToolkitLibrary = ToolkitLibrary::new(
    "NVRTC",
    &["libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12", "nvrtc64_130_0.dll", "nvrtc64_120_0.dll"],
);

/// Compiles `source` to PTX for [`Context::load`](crate::Context::load) or
/// [`load_cudarc`](crate::Context::load_cudarc). `options` are NVRTC's, one
/// in each string, such as `"-DWIDTH=8"`.
///
/// The source can `#include <device_global.cuh>`, or `<globals.cuh>` for the [generated
/// declarations](super::generate_header) of the default registry. Those of `half` types need the
/// toolkit's headers, as from `-I/usr/local/cuda/include`.
///
/// If it does not compile, the error is a
/// [`MalformedImage`](ErrorKind::MalformedImage) with NVRTC's log, whose line numbers are the
/// source's. It needs the toolkit's NVRTC on the library path, and no GPU.
///
/// ```no_run
/// let source = r#"
///     #include <device_global.cuh>
///     DEVICE_GLOBAL(unsigned, COUNT, 40);
///     extern "C" __global__ void add() { atomicAdd(&COUNT, AMOUNT); }
/// "#;
/// let ptx = device_global::cuda::compile(source, &["-DAMOUNT=2"])?;
/// # Ok::<(), device_global::Error>(())
/// ```
pub fn compile(source: &str, options: &[&str]) -> Result<String> {
    NVRTC.check_installed()?;
    let source = to_c_string("source", source)?;
    let options: Vec<_> =
        options.iter().map(|option| to_c_string("an option", option)).collect::<Result<_>>()?;
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    // A source that does not include the declarations compiles even if they cannot be generated.
    let declarations = generate_header(Registry::get_default());
    let text = to_c_string("a header", declarations.as_deref().unwrap_or(NOT_GENERATED))?;
    let headers = [HEADER.as_ptr().cast(), text.as_ptr()];
    let header_names = [c"device_global.cuh".as_ptr(), c"globals.cuh".as_ptr()];

    // SAFETY: the strings end in NULs and outlive the calls, and the program is destroyed once.
    let ptx = catch_panic("NVRTC", || unsafe {
        let (mut program, name) = (null_mut(), c"source.cu".as_ptr());
        check(
            sys::nvrtcCreateProgram(
                &mut program,
                source.as_ptr(),
                name,
                2,
                headers.as_ptr(),
                header_names.as_ptr(),
            ),
            "",
        )?;
        let program =
            DropGuard::new(program, |mut program| _ = sys::nvrtcDestroyProgram(&mut program));
        let status = sys::nvrtcCompileProgram(*program, options.len() as _, options.as_ptr());
        let log = read_output(*program, sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog)?;
        if log.contains(NOT_GENERATED["#error".len()..].trim()) {
            declarations?;
        }
        check(status, &log)?;
        if !log.is_empty() {
            tracing::warn!(log, "NVRTC reported warnings");
        }
        read_output(*program, sys::nvrtcGetPTXSize, sys::nvrtcGetPTX)
    })?;
    if ptx.is_empty() {
        return Err(error!(InvalidArgument, "NVRTC produces no PTX with these options"));
    }
    Ok(String::from_utf8_lossy(&format::define_extern_slots(ptx.as_bytes())?).into_owned())
}

fn to_c_string(what: &str, text: &str) -> Result<CString> {
    CString::new(text.trim_start_matches('\u{feff}').trim_end_matches('\0')).map_err(|cause| {
        error!(InvalidArgument, "{what} has a NUL at byte {}", cause.nul_position())
    })
}

/// # Safety
/// `program` is live, and `get_size` returns the size of the text that `get_text` writes.
unsafe fn read_output(
    program: nvrtcProgram,
    get_size: unsafe fn(nvrtcProgram, *mut usize) -> nvrtcResult,
    get_text: unsafe fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
) -> Result<String> {
    let mut size = 0;
    // SAFETY: the caller's promise.
    check(unsafe { get_size(program, &mut size) }, "")?;
    let mut text = allocate_zeroed::<u8>(size + 1)?;
    // SAFETY: the buffer has more than `size` bytes.
    check(unsafe { get_text(program, text.as_mut_ptr().cast()) }, "")?;
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
}

fn check(status: nvrtcResult, log: &str) -> Result<()> {
    let kind = match status {
        nvrtcResult::NVRTC_SUCCESS => return Ok(()),
        nvrtcResult::NVRTC_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
        nvrtcResult::NVRTC_ERROR_INVALID_OPTION => ErrorKind::InvalidArgument,
        nvrtcResult::NVRTC_ERROR_COMPILATION => ErrorKind::MalformedImage,
        _ => ErrorKind::Driver,
    };
    let code = status as i64;
    let message = format!("NVRTC failed with error {code}\n{log}");
    Err(Error::new(kind, message.trim_end()).with_driver_code(code))
}
