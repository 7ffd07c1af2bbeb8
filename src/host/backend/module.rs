//! The host back end's modules and kernels, which are Rust closures.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::LaunchConfig;
use hashbrown::HashMap;

use super::memory::{AddressSpace, Region};
use crate::backend::{Argument, Symbol};
use crate::error::{Result, error};
use crate::format::header::UNBOUND_ADDRESS;
use crate::format::symbol::mangle;
use crate::limits::MAX_CONSTANT_BYTES;

pub(super) type Body = Arc<dyn Fn(&Invocation) -> Result<()> + Send + Sync>;

/// Code for the host back end: the globals that it uses, its own variables, and its kernels.
///
/// A kernel runs once for each launch, on its queue's thread. An error or a panic in it is a
/// [`DeviceFault`](crate::ErrorKind::DeviceFault), which ends the context as it would on a GPU. Of this
/// library it may use only its [`Invocation`]: another call could wait for the kernel itself.
#[derive(Clone, Default)]
#[must_use]
pub struct Module {
    pub(crate) globals: Vec<(String, usize)>,
    pub(crate) constants: Vec<(String, usize)>,
    variables: Vec<(String, Vec<u8>)>,
    kernels: Vec<(String, Body)>,
}

impl std::fmt::Debug for Module {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Module").field("globals", &self.globals).finish_non_exhaustive()
    }
}

impl Module {
    /// Starts an empty module.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a slot for a global of `size` bytes, as `DEVICE_GLOBAL` does.
    pub fn global(mut self, name: &str, size: usize) -> Self {
        self.globals.push((name.into(), size));
        self
    }

    /// Adds a replica of a constant of `size` bytes, as `DEVICE_CONSTANT` does.
    pub fn constant(mut self, name: &str, size: usize) -> Self {
        self.constants.push((name.into(), size));
        // A size past the limit is refused at load.
        self.variable(name, vec![0; size.min(MAX_CONSTANT_BYTES + 1)])
    }

    /// Adds a variable that lives in the module, as `__device__` does.
    pub fn variable(mut self, name: &str, initial: impl Into<Vec<u8>>) -> Self {
        self.variables.push((name.into(), initial.into()));
        self
    }

    /// Adds a kernel.
    pub fn kernel(
        mut self,
        name: &str,
        body: impl Fn(&Invocation) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.kernels.push((name.into(), Arc::new(body)));
        self
    }
}

#[derive(Clone, Copy)]
struct Layout {
    offset: u64,
    /// The size of the value, which a slot only points to.
    size: usize,
    is_slot: bool,
}

/// A module's variables, once for each device.
pub(crate) struct LoadedModule {
    symbols: HashMap<String, Layout>,
    pub(super) bases: Vec<u64>,
    pub(super) kernels: Vec<(String, Body)>,
}

impl LoadedModule {
    pub(super) fn new(module: &Module, memory: &AddressSpace, devices: usize) -> Result<Self> {
        let (mut symbols, mut data) = (HashMap::new(), Vec::new());
        let slots = module.globals.iter().map(|(name, size)| (name, *size, None));
        let variables =
            module.variables.iter().map(|(name, initial)| (name, initial.len(), Some(initial)));
        for (name, size, initial) in slots.chain(variables) {
            let layout = Layout { offset: data.len() as u64, size, is_slot: initial.is_none() };
            match initial {
                Some(initial) => data.extend_from_slice(initial),
                None => data.extend(UNBOUND_ADDRESS.to_ne_bytes()),
            }
            data.resize((data.len() + 1).next_multiple_of(16), 0);
            if symbols.insert(mangle(name).into_owned(), layout).is_some() {
                return Err(error!(MalformedImage, "the module has two symbols named {name:?}"));
            }
        }
        let mut bases = Vec::new();
        for _ in 0..devices {
            let base = memory
                .allocate(data.len())
                .inspect_err(|_| bases.iter().for_each(|&base| drop(memory.free(base))))?;
            memory.region(base, data.len())?.with(|bytes| bytes.copy_from_slice(&data));
            bases.push(base);
        }
        Ok(Self { symbols, bases, kernels: module.kernels.clone() })
    }

    pub(super) fn symbol(&self, device: usize, name: &str) -> Option<Symbol> {
        let layout = self.symbols.get(name)?;
        let size = if layout.is_slot { size_of::<u64>() } else { layout.size };
        Some(Symbol { address: self.bases.get(device)? + layout.offset, size: Some(size) })
    }
}

/// One run of a host kernel: its way to its arguments and to memory.
pub struct Invocation {
    module: Arc<LoadedModule>,
    memory: Arc<AddressSpace>,
    device: usize,
    config: LaunchConfig,
    arguments: Vec<Vec<u8>>,
}

impl std::fmt::Debug for Invocation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Invocation")
            .field("device", &self.device)
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}

impl Invocation {
    pub(super) fn new(
        module: Arc<LoadedModule>,
        memory: Arc<AddressSpace>,
        device: usize,
        config: LaunchConfig,
        arguments: &[Argument<'_>],
    ) -> Self {
        let copy = |argument: &Argument<'_>| match argument {
            Argument::Value(bytes) => bytes.to_vec(),
            Argument::Address(address) => address.to_ne_bytes().to_vec(),
        };
        Self { module, memory, device, config, arguments: arguments.iter().map(copy).collect() }
    }

    /// The index of the device that runs the kernel.
    pub fn device(&self) -> usize {
        self.device
    }

    /// The launch's configuration, which the kernel may use as it likes.
    pub fn config(&self) -> LaunchConfig {
        self.config
    }

    /// An argument's bytes, if the launch has that many arguments.
    pub fn arg_bytes(&self, index: usize) -> Option<&[u8]> {
        self.arguments.get(index).map(Vec::as_slice)
    }

    /// An argument's value. A pointer is a `u64`.
    pub fn arg<T: Pod>(&self, index: usize) -> Result<T> {
        let value = self
            .arguments
            .get(index)
            .and_then(|bytes| bytemuck::try_pod_read_unaligned(bytes).ok());
        value.ok_or_else(|| {
            error!(
                InvalidArgument,
                "argument {index} is missing or not a {}",
                std::any::type_name::<T>()
            )
        })
    }

    /// A global, reached through its slot, or a constant or variable of the module, as elements of `E`.
    pub fn global<E: Pod>(&self, name: &str) -> Result<Cells<E>> {
        let absent =
            || error!(NotFound, "the kernel's module does not declare it").for_global(name);
        let layout = self.module.symbols.get(&*mangle(name)).ok_or_else(absent)?;
        let mut address = self.module.bases[self.device] + layout.offset;
        if layout.is_slot {
            address = self.at::<u64>(address, 1)?.get(0);
        }
        self.at(address, layout.size.checked_div(size_of::<E>()).unwrap_or(0))
            .map_err(|error| error.for_global(name))
    }

    /// `len` elements at an address of this context.
    pub fn at<E: Pod>(&self, address: u64, len: usize) -> Result<Cells<E>> {
        let region = self.memory.region(address, len.saturating_mul(size_of::<E>()))?;
        Ok(Cells { region, address, len, element: PhantomData })
    }
}

/// Device memory as a host kernel sees it. Each method is atomic, and panics on an index out of
/// bounds, which faults the device.
pub struct Cells<E> {
    region: Region,
    address: u64,
    len: usize,
    element: PhantomData<E>,
}

impl<E> std::fmt::Debug for Cells<E> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Cells").field("address", &self.address).field("len", &self.len).finish()
    }
}

impl<E: Pod> Cells<E> {
    /// The address of the first element.
    pub fn address(&self) -> u64 {
        self.address
    }

    #[inline]
    fn range(&self, first: usize, count: usize) -> std::ops::Range<usize> {
        assert!(
            count <= self.len && first <= self.len - count,
            "elements {first}.. are outside {}",
            self.len
        );
        first * size_of::<E>()..(first + count) * size_of::<E>()
    }

    /// Reads an element.
    #[inline]
    pub fn get(&self, index: usize) -> E {
        self.region.with(|bytes| bytemuck::pod_read_unaligned(&bytes[self.range(index, 1)]))
    }

    /// Writes an element.
    #[inline]
    pub fn set(&self, index: usize, value: E) {
        self.write(index, &[value]);
    }

    /// Adds to an element.
    #[inline]
    pub fn add(&self, index: usize, value: E)
    where
        E: std::ops::Add<Output = E>,
    {
        self.region.with(|bytes| {
            let bytes = &mut bytes[self.range(index, 1)];
            let sum = bytemuck::pod_read_unaligned::<E>(bytes) + value;
            bytes.copy_from_slice(bytemuck::bytes_of(&sum));
        });
    }

    /// Reads all elements.
    pub fn to_vec(&self) -> Vec<E> {
        let mut values = bytemuck::zeroed_vec(self.len);
        self.region.with(|bytes| bytemuck::cast_slice_mut(&mut values).copy_from_slice(bytes));
        values
    }

    /// Writes elements, from element `first`.
    #[inline]
    pub fn write(&self, first: usize, values: &[E]) {
        self.region.with(|bytes| {
            bytes[self.range(first, values.len())].copy_from_slice(bytemuck::cast_slice(values))
        });
    }
}
