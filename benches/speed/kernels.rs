//! The rows for the time inside kernels, beside plain variables.

use cudarc::driver::{LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use device_global::{Manifest, Registry};

use crate::compiler::map_in_parallel;
use crate::program::Gpu;
use crate::support::{AnyResult, Dice, Times, in_turns, readable, time};

const SOURCE: &str = include_str!("kernels.cu");
const KERNELS: [&str; 6] =
    ["stencil", "histogram", "convolution", "polynomial", "dequantise_16", "dequantise_2048"];
const COUNT: usize = 1 << 23;
const LAUNCH_COUNT: usize = 20;

/// Returns the times of the kernel with the worst ratio.
pub fn measure_worst_kernel(gpu: &Gpu, is_constant: bool) -> AnyResult<Times> {
    let source = if is_constant { format!("#define CONSTANT\n{SOURCE}") } else { SOURCE.into() };
    let plain_source = format!("#define PLAIN\n{source}");
    let cubins = map_in_parallel([&source, &plain_source], |source| gpu.compile_cubin(source));
    let cubins = cubins.into_iter().collect::<AnyResult<Vec<_>>>()?;
    let load = |side: usize| gpu.native.load_module(Ptx::from_binary(cubins[side].clone()));
    let (modules, (context, _)) = ([load(0)?, load(1)?], gpu.attach(&Registry::new())?);
    // SAFETY: the module is of this context, and is adopted once.
    let _image = unsafe { context.adopt_cudarc(&modules[0], &Manifest::discover(&cubins[0])?) }?;
    context.make_ready()?;

    let mut dice = Dice(4);
    let input: Vec<_> = (0..COUNT).map(|_| (dice.next() >> 20) as u32).collect();
    let (input, output) = (gpu.owner.clone_htod(&input)?, gpu.owner.alloc_zeros::<f32>(COUNT)?);
    let run = |side: usize, name: &str, launch_count: usize| {
        let (kernel, count) = (modules[side].load_function(name)?, COUNT as i32);
        let config =
            LaunchConfig { grid_dim: (8192, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };
        time(launch_count, || {
            for _ in 0..launch_count {
                // SAFETY: these are the arguments of every kernel, and the buffers have `COUNT` elements.
                unsafe {
                    gpu.owner
                        .launch_builder(&kernel)
                        .arg(&input)
                        .arg(&output)
                        .arg(&count)
                        .launch(config)
                }?;
            }
            gpu.stream.synchronize()
        })
    };
    let mut all_times = Vec::new();
    for name in KERNELS {
        let times = in_turns(21, || run(0, name, LAUNCH_COUNT), || run(1, name, LAUNCH_COUNT))?;
        let read_output = |side| -> AnyResult<_> {
            run(side, if name == "histogram" { "read_histogram" } else { name }, 1)?;
            Ok(gpu.owner.clone_dtoh(&output)?)
        };
        let ours = read_output(0)?;
        assert!(ours == read_output(1)? && ours.iter().any(|&value| value != 0.0), "{name}");
        println!(
            "  {name:17} {:>11} {:>11} {:>8.3}×",
            readable(times.ours),
            readable(times.baseline),
            times.ratio()
        );
        all_times.push(times);
    }
    context.teardown()?;
    Ok(all_times.into_iter().min_by(|left, right| left.ratio().total_cmp(&right.ratio())).unwrap())
}
