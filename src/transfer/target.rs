//! What a handle refers to, and which of its bytes a copy may touch.

use std::sync::Arc;

use crate::error::{Error, Result, error};
use crate::image::ModuleVariable;
use crate::instance::InstanceSet;
use crate::memory::KeepAlive;
use crate::registry::statics::Static;
use crate::registry::{GlobalRecord, HostAccess};
use crate::sync::fork::ParentOnly;

#[doc(hidden)]
#[derive(Clone)]
pub struct Target(pub(crate) TargetKind);

#[derive(Clone)]
pub(crate) enum TargetKind {
    Static(&'static Static),
    /// With the registration that `unregister` undoes; `None` for the latest.
    Registered(Arc<GlobalRecord>, Option<u64>),
    Variable(ParentOnly<Arc<VariableHandle>>),
}

pub(crate) struct VariableHandle {
    pub variable: ModuleVariable,
    /// Identifies the image's context.
    pub instances: Arc<InstanceSet>,
    /// Keeps the image loaded.
    pub _image: KeepAlive,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// Checked bytes of a global.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    pub target: &'a Target,
    pub record: &'a Arc<GlobalRecord>,
    pub offset: usize,
    pub len: usize,
}

impl Target {
    #[inline(always)]
    pub(crate) fn record(&self) -> Result<&Arc<GlobalRecord>> {
        match &self.0 {
            TargetKind::Static(declared) => declared.record(),
            TargetKind::Registered(record, _) => Ok(record),
            TargetKind::Variable(handle) => Ok(&handle.variable.record),
        }
    }

    pub(crate) fn name(&self) -> &str {
        match &self.0 {
            TargetKind::Static(declared) => declared.name(),
            TargetKind::Registered(record, _) => &record.name,
            TargetKind::Variable(handle) => &handle.variable.record.name,
        }
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        match &self.0 {
            TargetKind::Static(declared) => declared.size(),
            TargetKind::Registered(record, _) => record.size,
            TargetKind::Variable(handle) => handle.variable.record.size,
        }
    }

    /// The whole global, for uses that are not copies.
    #[inline]
    pub(crate) fn whole_span(&self) -> Result<Span<'_>> {
        let record = self.record()?;
        Ok(Span { target: self, record, offset: 0, len: record.size })
    }

    /// Like `whole_span`, for uses that need the global's address.
    #[inline]
    pub(crate) fn addressable_span(&self) -> Result<Span<'_>> {
        self.record()?.check_addressable().and_then(|()| self.whole_span())
    }

    /// Checks a copy of `len` bytes from element `start_index`, where an element has `stride` bytes.
    #[inline(always)]
    pub(crate) fn checked_span(
        &self,
        direction: Direction,
        start_index: usize,
        stride: usize,
        len: usize,
    ) -> Result<Span<'_>> {
        let record = self.record()?;
        let only = if direction == Direction::Read { HostAccess::Read } else { HostAccess::Write };
        let allowed = [HostAccess::ReadWrite, only].contains(&record.access());
        match start_index
            .checked_mul(stride)
            .filter(|&offset| len <= record.size && offset <= record.size - len)
        {
            Some(offset) if allowed => Ok(Span { target: self, record, offset, len }),
            _ => {
                Err(invalid_copy_error(record, allowed, start_index as u128 * stride as u128, len))
            }
        }
    }

    /// Checks a copy of the whole value, which the host holds in `len` bytes.
    #[inline(always)]
    pub(crate) fn exact_span(&self, direction: Direction, len: usize) -> Result<Span<'_>> {
        let span = self.checked_span(direction, 0, 1, len)?;
        if len < span.record.size {
            return Err(span.record.annotate(error!(
                Mismatch,
                "it has {} bytes, but the value has {len}", span.record.size
            )));
        }
        Ok(span)
    }
}

#[cold]
fn invalid_copy_error(record: &GlobalRecord, allowed: bool, offset: u128, len: usize) -> Error {
    record.annotate(match allowed {
        true => error!(
            OutOfBounds,
            "{len} bytes from byte {offset} reach past its {} bytes", record.size
        ),
        false => error!(
            AccessDenied,
            "the declared host access is {:?}, which forbids this copy",
            record.access()
        ),
    })
}
