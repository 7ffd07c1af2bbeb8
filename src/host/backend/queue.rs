//! In-order queues on worker threads, and the events between them.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use parking_lot::{Condvar, Mutex};

use crate::error::{Error, Result, catch_panic, error};

/// A context's first fault. After it, work is skipped and events still complete.
pub(super) type Fault = Arc<OnceLock<Error>>;

pub(super) fn check(fault: &Fault) -> Result<()> {
    fault.get().map_or(Ok(()), |error| Err(error.clone()))
}

type Work = Box<dyn FnOnce() -> Result<()> + Send>;

enum Step {
    Run(Work),
    Wait(Point),
}

pub(super) struct Queue {
    pub device: usize,
    fault: Fault,
    state: Mutex<QueueState>,
    has_steps: Condvar,
    progressed: Condvar,
}

#[derive(Default)]
struct QueueState {
    steps: VecDeque<Step>,
    enqueued: u64,
    finished: u64,
    has_worker: bool,
    worker: Option<JoinHandle<()>>,
    closed: bool,
}

/// The end of a queue's first so many steps.
#[derive(Clone)]
pub(super) struct Point(Arc<Queue>, u64);

impl Point {
    pub fn is_reached(&self) -> bool {
        self.0.state.lock().finished >= self.1
    }

    pub fn block(&self) {
        self.0.progressed.wait_while(&mut self.0.state.lock(), |state| state.finished < self.1);
    }
}

impl Queue {
    pub fn new(device: usize, fault: Fault) -> Arc<Self> {
        Arc::new(Self {
            device,
            fault,
            state: Mutex::default(),
            has_steps: Condvar::new(),
            progressed: Condvar::new(),
        })
    }

    pub fn end(self: &Arc<Self>) -> Point {
        Point(self.clone(), self.state.lock().enqueued)
    }

    /// Runs `work` on the calling thread if nothing is ahead of it, and gives it back otherwise.
    pub fn try_now<W: FnOnce() -> Result<()>>(&self, work: W) -> Result<Option<W>> {
        let state = self.state.lock();
        if state.finished < state.enqueued {
            return Ok(Some(work));
        }
        drop(state);
        self.run(work);
        check(&self.fault).map(|()| None)
    }

    /// Runs a copy, at once if the queue is idle.
    pub fn submit(
        self: &Arc<Self>,
        work: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.try_now(work)?.map_or(Ok(()), |work| self.defer(work))
    }

    /// Runs work on the queue's own thread.
    pub fn defer(
        self: &Arc<Self>,
        work: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.push(Step::Run(Box::new(work)))
    }

    pub fn wait(self: &Arc<Self>, point: Point) -> Result<()> {
        if point.is_reached() { Ok(()) } else { self.push(Step::Wait(point)) }
    }

    /// Waits for the steps and then for the worker's exit, so that no code of the library is left
    /// running when it is unloaded.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        let worker = state.worker.take();
        drop(state);
        self.has_steps.notify_one();
        let is_another =
            |worker: &JoinHandle<()>| worker.thread().id() != std::thread::current().id();
        drop(worker.filter(is_another).map(JoinHandle::join));
    }

    fn push(self: &Arc<Self>, step: Step) -> Result<()> {
        let mut state = self.state.lock();
        if !state.has_worker {
            let queue = self.clone();
            let spawned = std::thread::Builder::new()
                .name("device-global host queue".into())
                .spawn(move || queue.work());
            let worker = spawned
                .map_err(|cause| error!(OutOfMemory, "a queue's thread cannot start: {cause}"))?;
            (state.has_worker, state.worker) = (true, Some(worker));
        }
        state.steps.push_back(step);
        state.enqueued += 1;
        self.has_steps.notify_one();
        Ok(())
    }

    fn run(&self, work: impl FnOnce() -> Result<()>) {
        if self.fault.get().is_none()
            && let Err(cause) = catch_panic("a kernel", work)
        {
            self.fault.get_or_init(|| error!(DeviceFault, "{cause}"));
        }
    }

    fn work(&self) {
        let mut state = self.state.lock();
        loop {
            self.has_steps.wait_while(&mut state, |state| state.steps.is_empty() && !state.closed);
            let Some(step) = state.steps.pop_front() else {
                state.has_worker = false;
                return;
            };
            drop(state);
            match step {
                Step::Run(work) => self.run(work),
                Step::Wait(point) => point.block(),
            }
            state = self.state.lock();
            state.finished += 1;
            self.progressed.notify_all();
        }
    }
}
