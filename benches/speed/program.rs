//! The context and the modules that the rows run on.

use std::ffi::CString;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};
use device_global::backend::RawModule;
use device_global::{
    Context, Declaration, Global, Image, LaunchConfig, Manifest, Queue, Registry, cuda,
};

use crate::compiler::run_nvcc;
use crate::support::AnyResult;
use crate::support::driver::{self, Module, OneByOne, Slots, Stream};

pub const ONE_THREAD: LaunchConfig =
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };

pub struct Gpu {
    pub native: Arc<CudaContext>,
    pub owner: Arc<CudaStream>,
    pub stream: Stream,
}

impl Gpu {
    pub fn new(native: Arc<CudaContext>) -> AnyResult<Self> {
        let owner = native.new_stream()?;
        Ok(Self { stream: Stream(owner.cu_stream() as usize), native, owner })
    }

    /// A context like a running program's, with a small allocation of its own. Without one, the
    /// driver maps or unmaps 2 MiB at each side's first allocation and last free.
    pub fn warm(native: Arc<CudaContext>) -> AnyResult<Self> {
        let gpu = Self::new(native)?;
        driver::allocate(64)?;
        Ok(gpu)
    }

    pub fn compile_cubin(&self, source: &str) -> AnyResult<Vec<u8>> {
        let (major, minor) = self.native.compute_capability()?;
        Ok(run_nvcc(&[source], &format!("-cubin -arch=sm_{major}{minor}"))?)
    }

    pub fn attach(&self, registry: &Registry) -> AnyResult<(Context, Queue)> {
        let context = cuda::builder(&self.native)?.registry(registry).attach()?;
        let queue = context.queue(&self.owner)?;
        Ok((context, queue))
    }
}

/// A module's text and its globals. Every word of a global starts as the global's number plus one.
///
/// `touch` stores the sum of the first words of the first and last globals in `OUT`. `check` adds 1
/// to `OUT` unless the first four globals all hold its argument.
pub struct Program {
    pub names: Vec<CString>,
    pub initial: Vec<Vec<u8>>,
    ptx: String,
    slots: Slots,
}

/// A program that the driver has loaded, kernels and all.
pub struct Loaded {
    pub module: Module,
    pub touch: usize,
    pub check: usize,
}

impl Program {
    pub fn new(number: usize, globals: usize, size: usize, slots: Slots) -> Self {
        let names: Vec<_> =
            (0..globals).map(|global| format!("module_{number}_global_{global}")).collect();
        let declarations = slots.declare(names.iter().map(|name| (name.as_str(), size)));
        let fetch = |global: usize| {
            let global = global.min(globals - 1);
            let (space, symbol) = slots.get_symbol(&names[global]);
            format!("ld.{space}.u64 %a, [{symbol}]; ld.global.u64 %v, [%a];")
        };
        let compare: String =
            (0..4).map(|global| fetch(global) + " setp.ne.or.u64 %p, %v, %s, %p;\n").collect();
        let registers = ".reg .pred %p; .reg .b64 %a, %v, %s;";
        let ptx = format!(
            "{declarations}.global .align 8 .u64 OUT;\n\
             .visible .entry touch(.param .u64 unused) {{ {registers}\n\
             {} mov.u64 %s, %v; {} add.u64 %s, %s, %v; st.global.u64 [OUT], %s; ret; }}\n\
             .visible .entry check(.param .u64 expected) {{ {registers}\n\
             ld.param.u64 %s, [expected]; setp.ne.u64 %p, %s, %s;\n{compare}\
             @%p red.global.add.u64 [OUT], 1; ret; }}\n",
            fetch(0),
            fetch(globals),
        );
        let initial =
            (1..=globals as u64).map(|word| word.to_ne_bytes().repeat(size / 8)).collect();
        Self { names: names.into_iter().flat_map(CString::new).collect(), initial, ptx, slots }
    }

    /// Each global's host address is that of its initial value.
    pub fn declare(&self, registry: &Registry) -> AnyResult<Vec<Global>> {
        let declare = |(name, initial): (&CString, &Vec<u8>)| {
            let declaration = Declaration::new(name.to_str()?, initial.len()).initial(&**initial);
            Ok(registry.register(declaration.host_address(initial.as_ptr()))?)
        };
        self.names.iter().zip(&self.initial).map(declare).collect()
    }

    pub fn load(&self) -> AnyResult<Loaded> {
        let module = Module::load(&self.ptx)?;
        Ok(Loaded { touch: module.function(c"touch")?, check: module.function(c"check")?, module })
    }

    pub fn adopt(&self, context: &Context, loaded: &Loaded) -> AnyResult<Image> {
        let size = self.initial[0].len();
        let manifest = match self.slots {
            Slots::Header => Manifest::discover(&self.ptx)?,
            Slots::Listed => (self.names.iter().flat_map(|name| name.to_str()))
                .fold(Manifest::new(), |manifest, name| manifest.slot(name, name, size)),
        };
        // SAFETY: every row unloads the image, or tears down, before it drops the module.
        Ok(unsafe { context.adopt(RawModule(loaded.module.0), &manifest) }?)
    }

    pub fn make_one_by_one(
        &self,
        stream: Stream,
        loaded: &Loaded,
        made: &mut OneByOne,
    ) -> AnyResult {
        self.names
            .iter()
            .zip(&self.initial)
            .try_for_each(|(name, initial)| made.add(stream, &loaded.module, name, initial))
    }

    /// Reads a global's address from its slot.
    pub fn address(&self, loaded: &Loaded, global: usize) -> AnyResult<u64> {
        let (_, symbol) = self.slots.get_symbol(self.names[global].to_str()?);
        driver::read_word(loaded.module.symbol(&CString::new(symbol)?)?)
    }

    /// Checks what `touch` saw, and the last word behind every `stride`th slot.
    pub fn verify(&self, loaded: &Loaded, stride: usize) -> AnyResult {
        assert_eq!(loaded.out()?, 1 + self.names.len() as u64);
        for global in (stride / 2..self.names.len()).step_by(stride) {
            let address = self.address(loaded, global)?;
            assert_eq!(
                driver::read_word(address + self.initial[0].len() as u64 - 8)?,
                global as u64 + 1
            );
        }
        Ok(())
    }
}

impl Loaded {
    pub fn out(&self) -> AnyResult<u64> {
        driver::read_word(self.module.symbol(c"OUT")?)
    }
}

/// One program of 1,000 globals, loaded twice: for us and, made one by one, for the baseline.
pub struct Twins {
    pub program: Program,
    pub globals: Vec<Global>,
    pub queue: Queue,
    pub image: Image,
    pub ours: Loaded,
    pub theirs: Loaded,
    pub plain: OneByOne,
}

impl Twins {
    pub fn new(gpu: &Gpu, size: usize) -> AnyResult<Self> {
        let (program, registry, mut plain) =
            (Program::new(0, 1000, size, Slots::Header), Registry::new(), OneByOne::default());
        let (globals, (context, queue)) = (program.declare(&registry)?, gpu.attach(&registry)?);
        let (ours, theirs) = (program.load()?, Program::new(0, 1000, size, Slots::Listed).load()?);
        let image = program.adopt(&context, &ours)?;
        context.make_ready()?;
        program.make_one_by_one(gpu.stream, &theirs, &mut plain)?;
        gpu.stream.synchronize()?;
        Ok(Self { program, globals, queue, image, ours, theirs, plain })
    }

    pub fn finish(self) -> AnyResult {
        self.queue.context().teardown()?;
        self.plain.free()
    }
}
