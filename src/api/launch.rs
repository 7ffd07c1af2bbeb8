//! The easy way to launch, which prepares the image so that nobody can forget to.

use bytemuck::NoUninit;
use cudarc::driver::LaunchConfig;
use smallvec::SmallVec;

use super::global::Global;
use crate::backend::{Argument, RawKernel};
use crate::context::{Image, Queue};
use crate::error::Result;
use crate::queue::CommandEncoder;
use crate::transfer::{Located, Target};

/// Enqueues the rest of a launch, given one argument's address.
pub(crate) type Continuation<'r> = &'r mut dyn FnMut(&mut CommandEncoder<'_>, u64) -> Result<()>;

/// Another library's memory, which tracks the launches that read it.
pub(crate) trait Readable {
    fn lend(
        &self,
        queue: &Queue,
        encoder: &mut CommandEncoder<'_>,
        launch: Continuation<'_>,
    ) -> Result<()>;
}

/// Another library's memory, which tracks the launches that write it.
pub(crate) trait Writable {
    fn lend(
        &mut self,
        queue: &Queue,
        encoder: &mut CommandEncoder<'_>,
        launch: Continuation<'_>,
    ) -> Result<()>;
}

pub(crate) enum Lent<'a> {
    Shared(&'a dyn Readable),
    Unique(&'a mut dyn Writable),
}

/// A kernel of an [`Image`], which it keeps loaded.
#[derive(Clone, Debug)]
pub struct Kernel {
    pub(super) raw: RawKernel,
    pub(super) image: Image,
}

/// A kernel launch that is collecting its arguments. See [`Kernel::launch_builder`].
#[must_use = "nothing runs until `launch`"]
pub struct Launch<'a> {
    kernel: &'a Kernel,
    queue: &'a Queue,
    arguments: Vec<Argument<'a>>,
    /// The arguments whose address is found at the launch, by index.
    globals: Vec<(usize, &'a Target)>,
    lent: Vec<(usize, Lent<'a>)>,
}

/// What [`Launch::arg`] takes: a reference to plain data, to a [`Global`], or to a cudarc slice or
/// view. The second parameter only keeps those kinds apart, and is always inferred.
pub trait KernelArg<'a, Kind> {
    #[doc(hidden)]
    fn push(self, launch: &mut Launch<'a>);
}

#[doc(hidden)]
pub enum ByValue {}
#[doc(hidden)]
pub enum ByAddress {}

impl<'a, T: NoUninit> KernelArg<'a, ByValue> for &'a T {
    #[inline]
    fn push(self, launch: &mut Launch<'a>) {
        launch.arguments.push(Argument::Value(bytemuck::bytes_of(self)));
    }
}

impl<'a, T: ?Sized, A> KernelArg<'a, ByAddress> for &'a Global<T, A> {
    fn push(self, launch: &mut Launch<'a>) {
        launch.globals.push((launch.arguments.len(), &self.target));
        launch.address(0);
    }
}

impl Kernel {
    /// The kernel's image.
    pub fn image(&self) -> &Image {
        &self.image
    }

    /// The native kernel, valid until the image is unloaded.
    pub fn raw(&self) -> RawKernel {
        self.raw
    }

    /// Starts a launch on a queue of the kernel's context.
    #[inline(always)]
    pub fn launch_builder<'a>(&'a self, queue: &'a Queue) -> Result<Launch<'a>> {
        self.image.check_queue(queue)?;
        Ok(Launch {
            kernel: self,
            queue,
            arguments: Vec::new(),
            globals: Vec::new(),
            lent: Vec::new(),
        })
    }
}

impl<'a> Launch<'a> {
    /// Adds the next argument. A global, a slice or a view is passed as a pointer.
    #[inline(always)]
    pub fn arg<Kind>(&mut self, argument: impl KernelArg<'a, Kind>) -> &mut Self {
        argument.push(self);
        self
    }

    /// Adds a pointer to device memory that the application manages.
    pub fn address(&mut self, address: u64) -> &mut Self {
        self.arguments.push(Argument::Address(address));
        self
    }

    /// Adds plain data whose size is known only at run time.
    pub fn bytes(&mut self, bytes: &'a [u8]) -> &mut Self {
        self.arguments.push(Argument::Value(bytes));
        self
    }

    pub(crate) fn push_lent(&mut self, lent: Lent<'a>) {
        self.lent.push((self.arguments.len(), lent));
        self.address(0);
    }

    /// Prepares the image and enqueues the kernel. It can be called again.
    ///
    /// # Safety
    /// The arguments are those that the kernel takes, and the kernel touches only memory that it
    /// may, for as long as it runs.
    #[inline(always)]
    pub unsafe fn launch(&mut self, config: LaunchConfig) -> Result<()> {
        let (queue, native, driver) = (self.queue, self.queue.native(), &self.queue.state().driver);
        if native.in_order && self.globals.is_empty() && self.lent.is_empty() {
            let _call = driver.begin_call().map_err(|error| queue.annotate(error))?;
            if self.kernel.image.loaded().is_ready(native.device)
                // SAFETY: the caller's promise. A ready image's module outlasts the call.
                && unsafe { driver.launch_if_current(native.raw, self.kernel.raw, &config, &self.arguments) }
                    .map_err(|error| queue.annotate(error))?
            {
                return Ok(());
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.prepare_and_launch(config) }
    }

    #[inline(never)]
    unsafe fn prepare_and_launch(&mut self, config: LaunchConfig) -> Result<()> {
        let Self { kernel, queue, arguments, globals, lent } = self;
        queue.run(|scope, encoder| {
            scope.images.prepare(encoder, kernel.image.loaded())?;
            if !globals.is_empty() {
                let spans = globals
                    .iter()
                    .map(|(_, target)| target.addressable_span())
                    .collect::<Result<SmallVec<_, 8>>>()?;
                let located = &mut Located::<8>::default();
                scope.locate(encoder, spans.iter().copied(), located)?;
                for ((index, _), slice) in globals.iter().zip(&located.slices) {
                    arguments[*index] = Argument::Address(slice.address());
                }
            }
            lend_all(queue, encoder, lent, arguments, &mut |encoder, arguments| {
                let driver = encoder.driver();
                // SAFETY: the promise of `launch`'s caller. A prepared image's module outlasts the call.
                encoder.enqueue(|submission| unsafe {
                    driver.launch(submission, kernel.raw, &config, arguments)
                })?;
                encoder.submit_without_event()
            })
        })
    }
}

/// Runs `launch` inside the loan of every argument.
#[inline]
fn lend_all(
    queue: &Queue,
    encoder: &mut CommandEncoder<'_>,
    lent: &mut [(usize, Lent<'_>)],
    arguments: &mut [Argument<'_>],
    launch: &mut impl FnMut(&mut CommandEncoder<'_>, &[Argument<'_>]) -> Result<()>,
) -> Result<()> {
    let Some(((index, first), others)) = lent.split_first_mut() else {
        return launch(encoder, arguments);
    };
    let rest = &mut |encoder: &mut CommandEncoder<'_>, address| {
        arguments[*index] = Argument::Address(address);
        lend_all(queue, encoder, others, arguments, launch)
    };
    match first {
        Lent::Shared(memory) => memory.lend(queue, encoder, rest),
        Lent::Unique(memory) => memory.lend(queue, encoder, rest),
    }
}

impl std::fmt::Debug for Launch<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Launch")
            .field("kernel", self.kernel)
            .field("arguments", &self.arguments)
            .finish()
    }
}
