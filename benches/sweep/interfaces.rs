//! The same calls through a typed handle, by name, and through the C interface.

use std::borrow::Cow;
use std::ffi::CString;
use std::ptr::{from_ref, null_mut};

use device_global::capi::handles::{dg_global, dg_queue};
use device_global::capi::status::DG_OK;
use device_global::capi::{copies, registry, release, sections, state};
use device_global::{Global, Registry};

use crate::support::AnyResult;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interface {
    Typed,
    /// Finds the global again at every call.
    ByName,
    C,
}

pub const INTERFACES: [Interface; 3] = [Interface::Typed, Interface::ByName, Interface::C];

pub struct Named {
    pub name: String,
    pub symbol: CString,
    pub handle: dg_global,
}

impl Named {
    pub fn declare(registry: &Registry, number: usize, initial: &[u8]) -> AnyResult<Self> {
        let name = format!("global_{number}");
        Ok(Self {
            handle: dg_global(registry.declare(&name, initial)?),
            symbol: CString::new(&*name)?,
            name,
        })
    }

    pub fn size(&self) -> usize {
        self.handle.0.size()
    }
}

/// Calls the C interface with references, which are valid for the call.
macro_rules! c {
    ($module:ident::$function:ident($($argument:expr),*)) => {
        // SAFETY: see the macro's comment.
        match unsafe { $module::$function($($argument),*) } {
            DG_OK => AnyResult::Ok(()),
            _ => Err(concat!(stringify!($function), " failed").into()),
        }
    };
}

impl Interface {
    fn find<'a>(self, queue: &dg_queue, global: &'a Named) -> AnyResult<Cow<'a, Global>> {
        Ok(match self {
            Self::ByName => Cow::Owned(queue.0.context().find(&global.name)?),
            _ => Cow::Borrowed(&global.handle.0),
        })
    }

    pub fn address(self, queue: &dg_queue, global: &Named) -> AnyResult<u64> {
        let mut address = 0;
        match self {
            Self::Typed => Ok(global.handle.0.address(&queue.0)?),
            Self::ByName => Ok(queue.0.resolve(&global.name)?),
            Self::C => c!(registry::dg_global_address(queue, &global.handle, &mut address))
                .map(|()| address),
        }
    }

    pub fn write(self, queue: &dg_queue, global: &Named, bytes: &[u8]) -> AnyResult {
        match self {
            Self::C => c!(copies::dg_write(
                queue,
                &global.handle,
                0,
                bytes.as_ptr().cast(),
                bytes.len(),
                null_mut()
            )),
            _ => Ok(self.find(queue, global)?.write(&queue.0, bytes).map(drop)?),
        }
    }

    pub fn write_blocking(self, queue: &dg_queue, global: &Named, bytes: &[u8]) -> AnyResult {
        match self {
            Self::C => c!(copies::dg_write_blocking(
                queue,
                &global.handle,
                0,
                bytes.as_ptr().cast(),
                bytes.len()
            )),
            _ => Ok(self.find(queue, global)?.write_blocking(&queue.0, bytes)?),
        }
    }

    pub fn read(self, queue: &dg_queue, global: &Named, bytes: &mut [u8]) -> AnyResult {
        match self {
            Self::C => c!(copies::dg_read(
                queue,
                &global.handle,
                0,
                bytes.as_mut_ptr().cast(),
                bytes.len()
            )),
            _ => Ok(self.find(queue, global)?.read_into(&queue.0, bytes)?),
        }
    }

    /// Starts a read, and waits for it or, in Rust, awaits it.
    pub fn read_async(
        self,
        queue: &dg_queue,
        global: &Named,
        mut buffer: Vec<u8>,
        is_awaited: bool,
    ) -> AnyResult<Vec<u8>> {
        if self != Self::C {
            let pending = self.find(queue, global)?.read_async(&queue.0, 0, buffer)?;
            return Ok(if is_awaited { pollster::block_on(pending) } else { pending.wait() }?);
        }
        c!(copies::dg_read_async(
            queue,
            &global.handle,
            0,
            buffer.as_mut_ptr().cast(),
            buffer.len(),
            null_mut()
        ))?;
        Ok(queue.0.synchronize().map(|()| buffer)?)
    }

    pub fn copy(self, queue: &dg_queue, to: &Named, from: &Named, len: usize) -> AnyResult {
        match self {
            Self::C => c!(copies::dg_copy(queue, &to.handle, 0, &from.handle, 0, len, null_mut())),
            _ => Ok(self
                .find(queue, from)?
                .copy_range_to(&queue.0, 0..len, &*self.find(queue, to)?, 0)
                .map(drop)?),
        }
    }

    /// Writes the start of `source` to each.
    pub fn write_batch(self, queue: &dg_queue, globals: &[&Named], source: &[u8]) -> AnyResult {
        if self == Self::C {
            let item = |global: &&Named| copies::dg_write_item {
                global: &global.handle,
                offset: 0,
                source: source.as_ptr().cast(),
                size: global.size(),
            };
            let items: Vec<_> = globals.iter().map(item).collect();
            return c!(copies::dg_write_batch(queue, items.as_ptr(), items.len(), null_mut()));
        }
        let found =
            globals.iter().map(|global| self.find(queue, global)).collect::<AnyResult<Vec<_>>>()?;
        let mut batch = queue.0.writes();
        for global in &found {
            batch.write(global, &source[..global.size()]);
        }
        Ok(batch.submit().map(drop)?)
    }

    /// Reads each into the next part of `target`.
    pub fn read_batch(
        self,
        queue: &dg_queue,
        globals: &[&Named],
        mut target: &mut [u8],
    ) -> AnyResult {
        let parts = globals
            .iter()
            .map(|global| target.split_off_mut(..global.size()).expect("the target has room"));
        if self == Self::C {
            let item = |(global, part): (&&Named, &mut [u8])| copies::dg_read_item {
                global: &global.handle,
                offset: 0,
                destination: part.as_mut_ptr().cast(),
                size: part.len(),
            };
            let items: Vec<_> = globals.iter().zip(parts).map(item).collect();
            return c!(copies::dg_read_batch(queue, items.as_ptr(), items.len()));
        }
        let found =
            globals.iter().map(|global| self.find(queue, global)).collect::<AnyResult<Vec<_>>>()?;
        let mut batch = queue.0.reads();
        for (global, part) in found.iter().zip(parts) {
            batch.read(global, part);
        }
        Ok(batch.wait()?)
    }

    pub fn reset_globals(self, queue: &dg_queue) -> AnyResult {
        match self {
            Self::C => c!(state::dg_reset(queue, std::ptr::null(), null_mut())),
            _ => Ok(queue.0.reset_globals().map(drop)?),
        }
    }

    pub fn take_and_restore_snapshot(self, queue: &dg_queue) -> AnyResult {
        if self != Self::C {
            return Ok(queue.0.restore_snapshot(&queue.0.enqueue_snapshot()?.wait()?).map(drop)?);
        }
        let mut snapshot = null_mut();
        c!(state::dg_snapshot_create(queue, &mut snapshot))?;
        let restored = c!(state::dg_snapshot_restore(queue, snapshot, null_mut()));
        // SAFETY: the handle is not used again.
        unsafe { release::dg_snapshot_release(snapshot) };
        restored
    }

    pub fn exclusive(
        self,
        queue: &dg_queue,
        global: &Named,
        work: impl FnOnce() -> AnyResult,
    ) -> AnyResult {
        if self != Self::C {
            return queue.0.exclusive(&[&*self.find(queue, global)?], work);
        }
        c!(sections::dg_exclusive_begin(queue, &from_ref(&global.handle), 1))?;
        work().and(c!(sections::dg_exclusive_end(queue)))
    }
}
