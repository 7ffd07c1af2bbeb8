//! Large blocking copies, through a ring of pinned chunks that several threads fill or empty.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::Scope;

use crate::error::{Error, Result, error};
use crate::memory::{CHUNK_BYTES, DeviceSlice, MAX_CHUNKS, TemporaryBuffer};
use crate::queue::{CommandEncoder, PooledEvent};
use crate::sync::count_cores;

/// This many threads saturate the bus.
const MAX_WORKERS: usize = 8;

/// The host's side of one chunk.
enum HostPart<'a> {
    Source(&'a [u8]),
    Destination(&'a mut [u8]),
}

/// A chunk that no enqueued work uses, and its part.
type Job<'a> = (TemporaryBuffer, HostPart<'a>);

fn run_job((mut chunk, part): Job<'_>) -> TemporaryBuffer {
    // SAFETY: see `Job`. The pipeline's call outlasts its workers.
    let pinned = unsafe { chunk.as_host_bytes() };
    match part {
        HostPart::Source(bytes) => pinned[..bytes.len()].copy_from_slice(bytes),
        HostPart::Destination(bytes) => bytes.copy_from_slice(&pinned[..bytes.len()]),
    }
    chunk
}

fn stopped_worker_error() -> Error {
    error!(Panicked, "a staging thread has stopped")
}

/// Each chunk is free, with a worker, or in flight.
struct Pipeline<'a> {
    free_chunks: Vec<TemporaryBuffer>,
    /// Oldest first.
    in_flight_chunks: VecDeque<(TemporaryBuffer, PooledEvent)>,
    workers: Vec<(Sender<Job<'a>>, Receiver<TemporaryBuffer>)>,
    /// The chunk of a job that ran on this thread, when there are no workers.
    finished_chunk: Option<TemporaryBuffer>,
    started_count: usize,
    finished_count: usize,
}

impl<'a> Pipeline<'a> {
    fn new<'scope>(
        scope: &'scope Scope<'scope, 'a>,
        ring: Vec<TemporaryBuffer>,
        len: usize,
    ) -> Self {
        // Half of the chunks are with the workers, and half in flight.
        let count =
            (len / (2 * CHUNK_BYTES)).min(ring.len() / 2).min(count_cores() - 1).min(MAX_WORKERS);
        let spawn = |_| {
            let ((jobs, inbox), (outbox, results)) = (channel(), channel());
            let work =
                move || inbox.into_iter().try_for_each(|job| outbox.send(run_job(job))).is_ok();
            std::thread::Builder::new().spawn_scoped(scope, work).ok().map(|_| (jobs, results))
        };
        Self {
            free_chunks: ring,
            in_flight_chunks: VecDeque::new(),
            workers: (0..if count > 1 { count } else { 0 }).map_while(spawn).collect(),
            finished_chunk: None,
            started_count: 0,
            finished_count: 0,
        }
    }

    fn are_workers_busy(&self) -> bool {
        self.started_count - self.finished_count >= self.workers.len().max(1)
    }

    fn start_job(&mut self, job: Job<'a>) {
        match self.started_count.checked_rem(self.workers.len()) {
            Some(worker) => drop(self.workers[worker].0.send(job)),
            None => self.finished_chunk = Some(run_job(job)),
        }
        self.started_count += 1;
    }

    /// Waits for the oldest job.
    fn finish_job(&mut self) -> Result<TemporaryBuffer> {
        let chunk = match self.finished_count.checked_rem(self.workers.len()) {
            Some(worker) => self.workers[worker].1.recv().ok(),
            None => self.finished_chunk.take(),
        };
        self.finished_count += 1;
        chunk.ok_or_else(stopped_worker_error)
    }

    /// Enqueues `copy`, which gets the chunk as a slice.
    fn enqueue<'g>(
        &mut self,
        encoder: &mut CommandEncoder<'g>,
        chunk: TemporaryBuffer,
        copy: impl FnOnce(&mut CommandEncoder<'g>, DeviceSlice<'g>) -> Result<()>,
    ) -> Result<()> {
        let slice = encoder.retain_buffer(&chunk)?;
        copy(encoder, slice)?;
        self.in_flight_chunks.push_back((chunk, encoder.submit()?));
        Ok(())
    }

    fn wait_for_oldest_chunk(&mut self, encoder: &CommandEncoder<'_>) -> Result<TemporaryBuffer> {
        let (chunk, event) = self.in_flight_chunks.pop_front().ok_or_else(stopped_worker_error)?;
        event.wait(encoder.driver()).map(|()| chunk)
    }
}

/// Returns chunks for a copy of `len` bytes, if enough are free to speed it up.
pub(super) fn allocate_ring(
    encoder: &CommandEncoder<'_>,
    len: usize,
) -> Result<Option<Vec<TemporaryBuffer>>> {
    let (staging, count) = (&encoder.queues().memory.staging, (len / CHUNK_BYTES).min(MAX_CHUNKS));
    // A byte of a large copy gains about half as much as one of a small copy.
    staging.grow(encoder.driver(), count, len / 2)?;
    Ok(Some(staging.allocate_chunks(count)).filter(|ring| ring.len() >= (count / 2).max(2)))
}

pub(super) fn upload<'g>(
    encoder: &mut CommandEncoder<'g>,
    ring: Vec<TemporaryBuffer>,
    to: DeviceSlice<'g>,
    bytes: &[u8],
) -> Result<()> {
    encoder.run_and_wait(|encoder| {
        std::thread::scope(|scope| {
            let (mut pipeline, mut unstarted) =
                (Pipeline::new(scope, ring, bytes.len()), bytes.chunks(CHUNK_BYTES));
            for (index, len) in bytes.chunks(CHUNK_BYTES).map(<[u8]>::len).enumerate() {
                while !pipeline.are_workers_busy()
                    && let Some(part) = unstarted.next()
                {
                    let chunk = pipeline
                        .free_chunks
                        .pop()
                        .map_or_else(|| pipeline.wait_for_oldest_chunk(encoder), Ok)?;
                    pipeline.start_job((chunk, HostPart::Source(part)));
                }
                let (chunk, to) = (pipeline.finish_job()?, to.slice(index * CHUNK_BYTES, len));
                pipeline.enqueue(encoder, chunk, |encoder, from| {
                    encoder.copy(to, from.slice(0, len))
                })?;
            }
            Ok(())
        })
    })
}

pub(super) fn download<'g>(
    encoder: &mut CommandEncoder<'g>,
    ring: Vec<TemporaryBuffer>,
    bytes: &mut [u8],
    from: DeviceSlice<'g>,
) -> Result<()> {
    let len = bytes.len();
    encoder.run_and_wait(|encoder| {
        std::thread::scope(|scope| {
            let (mut pipeline, mut offsets) =
                (Pipeline::new(scope, ring, len), (0..len).step_by(CHUNK_BYTES).peekable());
            for part in bytes.chunks_mut(CHUNK_BYTES) {
                if pipeline.are_workers_busy() {
                    let chunk = pipeline.finish_job()?;
                    pipeline.free_chunks.push(chunk);
                }
                while let Some(&offset) = offsets.peek()
                    && let Some(chunk) = pipeline.free_chunks.pop()
                {
                    let from = from.slice(offset, CHUNK_BYTES.min(len - offset));
                    pipeline.enqueue(encoder, chunk, |encoder, to| encoder.copy(to, from))?;
                    offsets.next();
                }
                let chunk = pipeline.wait_for_oldest_chunk(encoder)?;
                pipeline.start_job((chunk, HostPart::Destination(part)));
            }
            (pipeline.finished_count..pipeline.started_count)
                .try_for_each(|_| pipeline.finish_job().map(drop))
        })
    })
}
