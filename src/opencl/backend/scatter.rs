//! Many small writes as one launch of `scatter.cl`, on a device that runs no host functions.

use std::sync::Arc;

use super::api::{Events, Id};
use super::context_api::ContextApi;
use super::kernel::Kernel;
use super::kernel::ONE_THREAD;
use super::program::{Program, Recipe};
use crate::backend::{Argument, ScatterInfo};
use crate::error::error;
use crate::{LaunchConfig, Result};

/// Indirect access covers unified shared memory, and a GPU's program variables need not be that.
pub(super) const INFO: ScatterInfo =
    ScatterInfo { min_pieces: 4, max_inline_bytes: 0, reaches_slots: false };

pub(super) struct ScatterKernel {
    kernel: Arc<Kernel>,
    _program: Program,
}

impl ScatterKernel {
    pub fn build(calls: &Arc<ContextApi>) -> Result<Self> {
        let (code, options) = (include_bytes!("scatter.cl"), "-cl-std=CL1.2");
        let program = Program::build(calls, Recipe { code, options, symbols: None })?;
        let kernel = program
            .kernel(c"scatter")?
            .ok_or_else(|| error!(NotFound, "the program has no scatter kernel"))?;
        Ok(Self { kernel, _program: program })
    }

    /// # Safety
    /// As for [`enqueue_scatter`](crate::backend::Scatter::enqueue_scatter), with an uploaded table.
    pub unsafe fn launch(
        &self,
        queue: Id,
        piece_count: usize,
        table: u64,
        events: Events,
    ) -> Result<()> {
        let config = LaunchConfig {
            grid_dim: (piece_count as u32, 1, 1),
            block_dim: (32, 1, 1),
            ..ONE_THREAD
        };
        // SAFETY: the caller's promise.
        unsafe { self.kernel.launch(queue, &config, &[Argument::Address(table)], events) }
    }
}
