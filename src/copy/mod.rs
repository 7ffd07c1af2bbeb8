//! How bytes move: the choice of a route, and each route's steps.

mod batch;
mod coalesce;
mod copier;
mod pipeline;
mod readback;
mod scatter;
mod strategy;

pub(crate) use self::batch::{ReadPlan, write_batch};
pub(crate) use self::copier::{Copier, Source, ZEROS, allocate_scratch, require_scratch};
pub(crate) use self::readback::ReadbackBuffer;
pub(crate) use self::strategy::SMALL_WRITE_BYTES;
