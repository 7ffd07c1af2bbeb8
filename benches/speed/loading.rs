//! The rows beside plain `__device__` variables, with the driver's load of the module included.

use std::process::Command;

use device_global::{Context, Queue, Registry};

use crate::compiler::{map_in_parallel, run_nvrtc};
use crate::program::{Gpu, ONE_THREAD};
use crate::support::driver::{self, Module};
use crate::support::{AnyResult, Times, in_turns, time};
use crate::warm::steps;

/// Where a module and its initial values come from.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Cubin,
    NvrtcPtx,
    /// A cubin whose globals have initialisers in place of host declarations.
    Initialisers,
    /// A cubin of constants with initialisers, beside `__constant__` variables.
    Constants,
}

/// Returns our image and the baseline's, for `count` globals of `word_count` words. The first word
/// starts as the global's number plus one, and `touch` stores the sum of the first and last globals'.
fn compile_pair(gpu: &Gpu, form: Form, count: usize, word_count: usize) -> AnyResult<[Vec<u8>; 2]> {
    let images = map_in_parallel([true, false], |is_ours| {
        let declare = |index: usize| match (is_ours, form, index + 1) {
            (false, Form::Constants, first) => {
                format!("__constant__ Value G{index} = {{{first}}};\n")
            }
            (true, Form::Constants, first) => {
                format!("DEVICE_CONSTANT(Value, G{index}, {{{first}}});\n")
            }
            (false, _, first) => format!("__device__ Value G{index} = {{{first}}};\n"),
            (true, Form::Initialisers, first) => {
                format!("DEVICE_GLOBAL(Value, G{index}, {{{first}}});\n")
            }
            (true, ..) => format!("DEVICE_GLOBAL(Value, G{index});\n"),
        };
        let source = format!(
            "#include <device_global.cuh>\nusing Value = unsigned long long[{word_count}];\n{}\
             extern \"C\" __global__ void touch(unsigned long long* out) {{ *out = G0[0] + G{}[0]; }}",
            (0..count).map(declare).collect::<String>(),
            count - 1
        );
        match form {
            Form::NvrtcPtx => Ok([run_nvrtc(&source, &[])?, vec![0]].concat()),
            _ => gpu.compile_cubin(&source),
        }
    });
    Ok(images.into_iter().collect::<AnyResult<Vec<_>>>()?.try_into().unwrap())
}

/// An attached context, with the host's declarations.
struct Job<'a> {
    gpu: &'a Gpu,
    context: Context,
    queue: Queue,
    count: usize,
    out: u64,
}

impl<'a> Job<'a> {
    fn new(gpu: &'a Gpu, form: Form, count: usize, word_count: usize) -> AnyResult<Self> {
        let registry = Registry::new();
        for index in (0..count).filter(|_| matches!(form, Form::Cubin | Form::NvrtcPtx)) {
            let mut value = vec![0; word_count];
            value[0] = index as u64 + 1;
            registry.declare(&format!("G{index}"), &value[..])?;
        }
        let (context, queue) = gpu.attach(&registry)?;
        Ok(Self { gpu, context, queue, count, out: driver::allocate(8)? })
    }

    fn check_output(&self, expected: u64) -> AnyResult {
        assert_eq!(driver::read_word(self.out)?, expected);
        self.gpu.stream.write(self.out, &[0; 8]).and_then(|()| self.gpu.stream.synchronize())
    }

    fn time_ours(&self, code: &[u8]) -> AnyResult<f64> {
        let mut image = None;
        let elapsed = time(1, || {
            let kernel = image.insert(self.context.load(code)?).kernel("touch")?;
            // SAFETY: the kernel takes a pointer to one word.
            unsafe { kernel.launch_builder(&self.queue)?.address(self.out).launch(ONE_THREAD) }?;
            self.gpu.stream.synchronize()
        })?;
        image.iter().try_for_each(|image| image.unload())?;
        self.context.remove_associated_resources()?;
        self.check_output(1 + self.count as u64).map(|()| elapsed)
    }

    fn time_plain(&self, code: &[u8]) -> AnyResult<f64> {
        let mut module = None;
        let elapsed = time(1, || {
            let kernel = module.insert(Module::load_image(code)?).function(c"touch")?;
            self.gpu.stream.launch(kernel, self.out)?;
            self.gpu.stream.synchronize()
        })?;
        self.check_output(1 + self.count as u64).map(|()| elapsed)
    }

    fn finish(self) -> AnyResult {
        self.context.teardown()?;
        driver::free(self.out)
    }
}

pub fn measure_load(gpu: &Gpu, form: Form, count: usize, rounds: usize) -> AnyResult<Times> {
    let ([ours, plain], job) = (compile_pair(gpu, form, count, 8)?, Job::new(gpu, form, count, 8)?);
    let times = in_turns(rounds, || job.time_ours(&ours), || job.time_plain(&plain))?;
    job.finish().map(|()| times)
}

/// Runs `load-1000` once in each of several new processes, with the JIT cache off.
pub fn measure_cold_load(gpu: &Gpu) -> AnyResult<Times> {
    let images = compile_pair(gpu, Form::Cubin, 1000, 8)?;
    let path = std::env::temp_dir().join(format!("device-global-cold-{}", std::process::id()));
    let run_child = |side: &str, image: &[u8]| {
        std::fs::write(&path, image)?;
        let mut child = Command::new(std::env::current_exe()?);
        child.args(["--cold-side", side, "--image"]).arg(&path).env("CUDA_CACHE_DISABLE", "1");
        let output = child.output()?;
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        Ok(String::from_utf8(output.stdout)?.trim().parse().map_err(|_| stderr)?)
    };
    let times = in_turns(3, || run_child("ours", &images[0]), || run_child("plain", &images[1]))?;
    Ok(std::fs::remove_file(path).map(|()| times)?)
}

/// The child process of `measure_cold_load`. It prints its time.
pub fn run_cold_side(gpu: &Gpu, side: &str, image_path: &str) -> AnyResult {
    let (job, code) = (Job::new(gpu, Form::Cubin, 1000, 8)?, std::fs::read(image_path)?);
    println!("{}", if side == "ours" { job.time_ours(&code) } else { job.time_plain(&code) }?);
    job.finish()
}

/// Writes a value of 256 B that each module uses, and launches each module in turn.
pub fn measure_shared_write(gpu: &Gpu, form: Form, module_count: usize) -> AnyResult<Times> {
    const STEP_COUNT: usize = 100;
    let ([ours, plain], job) = (compile_pair(gpu, form, 1, 32)?, Job::new(gpu, form, 1, 32)?);
    let (mut kernels, mut modules) = (Vec::new(), Vec::new());
    for _ in 0..module_count {
        kernels.push(job.context.load(&ours)?.kernel("touch")?);
        let module = Module::load_image(&plain)?;
        modules.push((module.symbol(c"G0")?, module.function(c"touch")?, module));
    }
    let global = job.context.find("G0")?.cast::<[u64; 32]>()?;
    let time_steps = |step: &dyn Fn(usize, &[u64; 32]) -> AnyResult| {
        let elapsed =
            steps(gpu, STEP_COUNT, |index| step(index % module_count, &[index as u64; 32]))?;
        job.check_output(2 * (STEP_COUNT as u64 - 1)).map(|()| elapsed)
    };
    let our_step = |module: usize, value: &[u64; 32]| {
        global.write(&job.queue, value)?;
        // SAFETY: the kernel takes a pointer to one word.
        Ok(unsafe {
            kernels[module].launch_builder(&job.queue)?.address(job.out).launch(ONE_THREAD)
        }?)
    };
    let plain_step = |module: usize, value: &[u64; 32]| {
        modules
            .iter()
            .try_for_each(|&(address, ..)| gpu.stream.write(address, bytemuck::bytes_of(value)))?;
        gpu.stream.launch(modules[module].1, job.out)
    };
    let times = in_turns(
        if module_count < 32 { 201 } else { 21 },
        || time_steps(&our_step),
        || time_steps(&plain_step),
    )?;
    job.finish().map(|()| times)
}
