//! The kernel that does many small writes as one launch.

use std::ffi::CStr;
use std::ptr::null_mut;

use cudarc::driver::{LaunchConfig, sys};
use parking_lot::Mutex;

use super::launch::launch_kernel;
use super::status::call;
use crate::backend::{Argument, Table};
use crate::error::Result;

pub(super) const INLINE_BYTES: usize = 2048;
const WARPS_IN_BLOCK: u32 = 4;

/// The two forms of the kernel, in one context.
pub(super) struct ScatterKernels {
    inline: usize,
    from_device: usize,
}

fn generate_source() -> String {
    let entry = |name: &str, parameter: &str, address: &str, space: &str| {
        include_str!("scatter.ptx")
            .replace("$NAME", name)
            .replace("$TABLE_PARAMETER", parameter)
            .replace("$TABLE_ADDRESS", address)
            .replace("$SPACE", space)
    };
    let inline_parameter = format!(".param .align 8 .b8 table[{INLINE_BYTES}]");
    format!(
        ".version 7.0\n.target sm_50\n.address_size 64\n{}{}\0",
        entry("device_global_scatter_inline", &inline_parameter, "mov.u64 %table, table", "param"),
        entry(
            "device_global_scatter",
            ".param .u64 table",
            "ld.param.u64 %table, [table]",
            "global"
        ),
    )
}

/// A library is compiled once for the process, and the driver unloads it with each context.
fn load_library() -> Result<sys::CUlibrary> {
    static LIBRARY: Mutex<usize> = Mutex::new(0);
    let loaded = &mut *LIBRARY.lock();
    if *loaded == 0 {
        let mut library = null_mut();
        let source = generate_source();
        let code = source.as_ptr().cast();
        // SAFETY: the text ends in a NUL, the driver copies it, and there are no options.
        unsafe {
            call!(cuLibraryLoadData(
                &mut library,
                code,
                null_mut(),
                null_mut(),
                0,
                null_mut(),
                null_mut(),
                0
            ))?;
        }
        *loaded = library as usize;
    }
    Ok(*loaded as sys::CUlibrary)
}

impl ScatterKernels {
    /// Loads the kernels into the current context.
    pub fn load() -> Result<Self> {
        let mut module = null_mut();
        // SAFETY: the library is never unloaded.
        unsafe { call!(cuLibraryGetModule(&mut module, load_library()?))? };
        let function = |name: &CStr| {
            let mut function = null_mut();
            // SAFETY: the module lives as long as the context.
            unsafe { call!(cuModuleGetFunction(&mut function, module, name.as_ptr())) }
                .map(|()| function as usize)
        };
        Ok(Self {
            inline: function(c"device_global_scatter_inline")?,
            from_device: function(c"device_global_scatter")?,
        })
    }

    /// # Safety
    /// As for [`enqueue_scatter`](crate::backend::Scatter::enqueue_scatter).
    pub unsafe fn launch(
        &self,
        stream: sys::CUstream,
        piece_count: usize,
        table: Table<'_>,
    ) -> Result<()> {
        let count = piece_count as u32;
        let config = LaunchConfig {
            grid_dim: (count.div_ceil(WARPS_IN_BLOCK), 1, 1),
            block_dim: (32, WARPS_IN_BLOCK, 1),
            shared_mem_bytes: 0,
        };
        let mut padded = [0; INLINE_BYTES];
        let (function, table) = match table {
            Table::Device(address) => (self.from_device, Argument::Address(address)),
            Table::Inline(bytes) => {
                padded[..bytes.len()].copy_from_slice(bytes);
                (self.inline, Argument::Value(&padded))
            }
        };
        // SAFETY: each argument is as large as the function's parameter.
        unsafe {
            launch_kernel(
                stream,
                function,
                &config,
                &[Argument::Value(bytemuck::bytes_of(&count)), table],
            )
        }
    }
}
