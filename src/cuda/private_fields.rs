//! What cudarc shows only through `Debug`.

use std::fmt::{self, Write};

use cudarc::driver::LaunchArgs;
use smallvec::SmallVec;

use crate::backend::RawQueue;

/// Ends the formatting after `max_len` bytes.
struct Prefix {
    text: SmallVec<u8, 96>,
    max_len: usize,
}

impl Write for Prefix {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.text.extend_from_slice_copy(text.as_bytes());
        if self.text.len() < self.max_len { Ok(()) } else { Err(fmt::Error) }
    }
}

fn format_prefix(value: &impl fmt::Debug, max_len: usize) -> SmallVec<u8, 96> {
    let mut prefix = Prefix { text: SmallVec::new(), max_len };
    let _is_cut_short = write!(prefix, "{value:?}");
    prefix.text
}

pub(super) fn get_launch_stream(launch: &LaunchArgs<'_>) -> Option<RawQueue> {
    const START: &str = "LaunchArgs { stream: CudaStream { cu_stream: 0x";
    let text = format_prefix(launch, START.len() + 17);
    let (digits, _) = str::from_utf8(&text).ok()?.strip_prefix(START)?.split_once(',')?;
    usize::from_str_radix(digits, 16).ok().map(RawQueue)
}

/// `Ptx::to_src` panics for a binary image, and for a file that is missing or not text.
#[cfg(feature = "nvrtc")]
pub(super) fn get_image_bytes(ptx: &cudarc::nvrtc::Ptx) -> crate::Result<Vec<u8>> {
    use crate::error::{catch_panic, error};

    if let Some(bytes) = ptx.as_bytes() {
        return crate::error::copy_to_vec(bytes);
    }
    let text = if format_prefix(ptx, 8).starts_with(b"Ptx(Src(") {
        String::new()
    } else {
        format!("{ptx:?}")
    };
    if let Some(list) = text.strip_circumfix("Ptx(Binary([", "]))") {
        return Ok(list.split(", ").flat_map(str::parse).collect());
    }
    match text.strip_circumfix("Ptx(File(\"", "\"))").filter(|path| !path.contains('\\')) {
        Some(path) => {
            std::fs::read(path).map_err(|cause| error!(NotFound, "cannot read {path:?}: {cause}"))
        }
        None => catch_panic("cudarc", || Ok(ptx.to_src().into_bytes())),
    }
}

#[cfg(all(test, feature = "nvrtc"))]
mod tests {
    use cudarc::nvrtc::Ptx;

    use super::*;

    #[test]
    fn reads_every_kind_of_ptx() {
        let read = |ptx| get_image_bytes(&ptx).map_err(|error| error.kind());
        assert_eq!(read(Ptx::from_src("a \"b\"\n")), Ok(b"a \"b\"\n".to_vec()));
        assert_eq!(read(Ptx::from_binary(vec![0, 127, 255])), Ok(vec![0, 127, 255]));
        assert_eq!(read(Ptx::from_file(file!())), Ok(include_bytes!("private_fields.rs").to_vec()));
        assert_eq!(read(Ptx::from_file("absent.ptx")), Err(crate::ErrorKind::NotFound));
    }
}
