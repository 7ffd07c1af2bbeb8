//! Plain CUDA driver calls, for the baselines.
//!
//! The callers keep the context current and pass live handles. A benchmark may rest on that.

use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;

pub use cudarc::driver::sys;

use super::AnyResult;

/// Calls the driver, and returns its error.
macro_rules! cu {
    ($function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: see the comment of the `driver` module.
        unsafe { cudarc::driver::sys::$function($($argument),*) }.result()?
    };
}
pub(crate) use cu;

#[derive(Clone, Copy)]
pub struct Stream(pub usize);

impl Stream {
    pub fn raw(self) -> sys::CUstream {
        self.0 as _
    }

    #[inline]
    pub fn write(self, to: u64, bytes: &[u8]) -> AnyResult {
        cu!(cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.raw()));
        Ok(())
    }

    /// Launches one thread, with one 64-bit argument.
    #[inline]
    pub fn launch(self, function: usize, argument: u64) -> AnyResult {
        let mut arguments = [&raw const argument as *mut c_void];
        cu!(cuLaunchKernel(
            function as _,
            1,
            1,
            1,
            1,
            1,
            1,
            0,
            self.raw(),
            arguments.as_mut_ptr(),
            null_mut()
        ));
        Ok(())
    }

    pub fn record(self) -> AnyResult<usize> {
        let mut event = null_mut();
        cu!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32));
        cu!(cuEventRecord(event, self.raw()));
        Ok(event as usize)
    }

    pub fn synchronize(self) -> AnyResult {
        cu!(cuStreamSynchronize(self.raw()));
        Ok(())
    }
}

pub fn allocate(bytes: usize) -> AnyResult<u64> {
    let mut address = 0;
    cu!(cuMemAlloc_v2(&mut address, bytes));
    Ok(address)
}

pub fn free(address: u64) -> AnyResult {
    cu!(cuMemFree_v2(address));
    Ok(())
}

#[inline]
pub fn read_word(address: u64) -> AnyResult<u64> {
    let mut word = 0_u64;
    cu!(cuMemcpyDtoH_v2((&raw mut word).cast(), address, 8));
    Ok(word)
}

/// A module that is unloaded when dropped.
pub struct Module(pub usize);

impl Module {
    pub fn load(ptx: &str) -> AnyResult<Self> {
        Self::load_image(CString::new(ptx)?.as_bytes_with_nul())
    }

    /// `image` is a cubin, or PTX with a final NUL.
    pub fn load_image(image: &[u8]) -> AnyResult<Self> {
        let mut module = null_mut();
        cu!(cuModuleLoadData(&mut module, image.as_ptr().cast()));
        Ok(Self(module as usize))
    }

    #[inline]
    pub fn symbol(&self, name: &CStr) -> AnyResult<u64> {
        let mut address = 0;
        cu!(cuModuleGetGlobal_v2(&mut address, null_mut(), self.0 as _, name.as_ptr()));
        Ok(address)
    }

    pub fn function(&self, name: &CStr) -> AnyResult<usize> {
        let mut function = null_mut();
        cu!(cuModuleGetFunction(&mut function, self.0 as _, name.as_ptr()));
        Ok(function as usize)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is loaded, and is not used again.
        unsafe { sys::cuModuleUnload(self.0 as _) };
    }
}

/// Where a module keeps its globals' addresses.
#[derive(Clone, Copy, PartialEq)]
pub enum Slots {
    /// In constant memory, as nvcc compiles `device_global.cuh`.
    Header,
    /// In a global variable each, as DPC++ has them.
    Listed,
}

impl Slots {
    /// Returns the state space and the symbol of a global's slot.
    pub fn get_symbol(self, name: &str) -> (&'static str, String) {
        match self {
            Self::Header => ("const", format!("{name}_dg_slot")),
            Self::Listed => ("global", name.into()),
        }
    }

    /// Declares globals of these names and sizes in PTX.
    pub fn declare<'a>(self, globals: impl Iterator<Item = (&'a str, usize)>) -> String {
        let declare = |(name, size)| {
            let ((space, symbol), descriptor) = (self.get_symbol(name), 0xD602_usize << 48 | size);
            format!(
                ".{space} .align 8 .u64 {symbol}[2] = {{-2401263026318606336, {descriptor}}};\n"
            )
        };
        ".version 7.0\n.target sm_50\n.address_size 64\n".to_owned()
            + &globals.map(declare).collect::<String>()
    }
}

/// Globals made one by one, as DPC++ makes them.
#[derive(Default)]
pub struct OneByOne {
    pub addresses: Vec<u64>,
    events: Vec<usize>,
}

impl OneByOne {
    /// An allocation, a copy and an event; then a look-up, a pointer write and an event.
    pub fn add(
        &mut self,
        stream: Stream,
        module: &Module,
        name: &CStr,
        initial: &[u8],
    ) -> AnyResult {
        let address = allocate(initial.len())?;
        stream.write(address, initial)?;
        self.events.push(stream.record()?);
        stream.write(module.symbol(name)?, &address.to_ne_bytes())?;
        self.events.push(stream.record()?);
        self.addresses.push(address);
        Ok(())
    }

    pub fn free(self) -> AnyResult {
        for event in self.events {
            cu!(cuEventDestroy_v2(event as _));
        }
        self.addresses.into_iter().try_for_each(free)
    }
}
