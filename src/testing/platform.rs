//! What the suites need from a back end, beyond the trait itself.

use super::SteppedPlatform;
use super::program::Program;
use crate::error::error;
use crate::sync::CallGuard;
use crate::{Context, ContextBuilder, Global, Image, Kernel, LaunchConfig, Queue, Result};

/// A driver to test on.
pub trait Platform: Sync {
    /// The most devices that a context can have.
    fn max_devices(&self) -> usize {
        1
    }

    /// How many launches a thread may enqueue before it waits for them, in cases where many threads
    /// share a queue. Lower it for a driver whose commands slow down as they pile up.
    fn max_backlog(&self) -> usize {
        100
    }

    /// Gives a native context that nothing else is using. Without a device it is an error.
    fn native(&self, devices: usize) -> Result<Box<dyn Native>>;

    /// The stepped driver that does this platform's work, if one does.
    fn stepped(&self) -> Option<&SteppedPlatform> {
        None
    }
}

/// One native context.
///
/// # Safety
///
/// [`Programmed`] launches the kernels from [`load`](Self::load) in safe code. So they take the
/// arguments that [`Program`] documents, and touch only the memory that those describe.
pub unsafe trait Native: Send + Sync {
    /// Starts an attachment. It may be called many times.
    fn builder(&self) -> Result<ContextBuilder>;

    /// Gives a new queue that waits for no other.
    fn queue(&self, context: &Context, device: usize) -> Result<Queue> {
        context.create_queue(device)
    }

    /// Compiles a program and loads it, with [`Program::load`].
    fn load(&self, context: &Context, program: &Program) -> Result<Image>;

    /// Holds back all later work on the queue, without blocking the host or other queues.
    fn stall(&self, queue: &Queue) -> Result<Stall>;

    /// Ends the native context behind the library's back. It is not used again.
    ///
    /// # Safety
    /// No call of the library is in progress on the context, since its memory goes at once.
    unsafe fn reset(&self) -> Result<()> {
        Err(error!(Unsupported, "this platform cannot reset a context"))
    }

    /// Captures what `record` enqueues on the queue. Without graphs, `record` is not called.
    fn capture(&self, _queue: &Queue, _record: &mut dyn FnMut()) -> Result<Box<dyn Graph>> {
        Err(error!(Unsupported, "this platform has no graphs"))
    }
}

/// Checks that an attachment is of this native context, and holds off its teardown.
pub(super) fn begin_call<'a>(
    context: &'a Context,
    backend: &str,
    handle: usize,
) -> Result<CallGuard<'a>> {
    let state = context.state();
    if (state.driver.info.name, state.driver.info.handle) != (backend, handle) {
        return Err(error!(WrongContext, "it belongs to another native context"));
    }
    state.driver.begin_call()
}

/// Work from [`Native::capture`].
pub trait Graph: Send {
    /// Enqueues the work on a queue of the (device, context) that captured it.
    fn replay(&self, queue: &Queue) -> Result<()>;
}

/// Lets a stalled queue go on when it is dropped.
#[must_use = "dropping it ends the stall"]
pub struct Stall(Option<Box<dyn FnOnce() + Send>>);

impl Stall {
    /// Makes a stall that `release` ends.
    pub fn new(release: impl FnOnce() + Send + 'static) -> Self {
        Self(Some(Box::new(release)))
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|release| release());
    }
}

impl std::fmt::Debug for Stall {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Stall")
    }
}

/// A loaded [`Program`], whose kernels can be launched safely.
#[derive(Clone, Debug)]
pub struct Programmed {
    /// The program's image.
    pub image: Image,
    sizes: Vec<usize>,
    kernels: [Kernel; 4],
}

impl Programmed {
    /// Loads a program and finds its kernels.
    pub fn load(native: &dyn Native, context: &Context, program: &Program) -> Result<Self> {
        let image = native.load(context, program)?;
        let kernels = [
            image.kernel("add")?,
            image.kernel("copy")?,
            image.kernel("locate")?,
            image.kernel("fill")?,
        ];
        let sizes = program
            .globals
            .iter()
            .map(|(_, size)| *size)
            .chain(program.variables.iter().map(|(_, bytes)| bytes.len()));
        Ok(Self { image, sizes: sizes.collect(), kernels })
    }

    /// Launches `add`. Like the other launches, it panics on arguments outside the symbols.
    pub fn add(&self, queue: &Queue, symbol: usize, word: usize, amount: u32) -> Result<()> {
        self.check_inside((symbol, word.saturating_mul(4)), 4);
        assert!(self.sizes[symbol].is_multiple_of(4));
        self.launch(queue, 0, None, &[symbol, word, amount as usize])
    }

    /// Launches `copy`. Each side is a symbol and a byte offset, and they do not overlap.
    pub fn copy(
        &self,
        queue: &Queue,
        to: (usize, usize),
        from: (usize, usize),
        len: usize,
    ) -> Result<()> {
        self.check_inside(to, len);
        self.check_inside(from, len);
        self.launch(queue, 1, None, &[to.0, to.1, from.0, from.1, len])
    }

    /// Launches `locate`.
    pub fn locate(&self, queue: &Queue, to: usize, from: usize) -> Result<()> {
        assert!(self.sizes[to] == 8 && from < self.sizes.len());
        self.launch(queue, 2, None, &[to, from])
    }

    /// Launches `fill` on a whole global, which is passed as an argument.
    pub fn fill(&self, queue: &Queue, global: &Global<[u32]>, value: u32) -> Result<()> {
        self.launch(queue, 3, Some(global), &[global.len(), value as usize])
    }

    fn check_inside(&self, (symbol, offset): (usize, usize), len: usize) {
        let is_inside = offset.checked_add(len).is_some_and(|end| end <= self.sizes[symbol]);
        assert!(is_inside, "{len} bytes from byte {offset} are outside symbol {symbol}");
    }

    fn launch(
        &self,
        queue: &Queue,
        kernel: usize,
        pointer: Option<&Global<[u32]>>,
        words: &[usize],
    ) -> Result<()> {
        let narrow = |&word| u32::try_from(word).expect("a kernel's argument fits in 32 bits");
        let words: Vec<_> = words.iter().map(narrow).collect();
        let mut launch = self.kernels[kernel].launch_builder(queue)?;
        if let Some(global) = pointer {
            launch.arg(global);
        }
        for word in &words {
            launch.arg(word);
        }
        // SAFETY: these are the arguments that `Program` documents, checked against the sizes.
        unsafe {
            launch.launch(LaunchConfig {
                grid_dim: (1, 1, 1),
                block_dim: (1, 1, 1),
                shared_mem_bytes: 0,
            })
        }
    }
}
