//! Images from the real compilers, in each of their modes.

use std::io::{Read, Seek};
use std::os::fd::{AsFd, AsRawFd};

use cudarc::nvrtc::Ptx;
use device_global::testing::Operation;
use device_global::{Declaration, Manifest};

use super::*;
use crate::compiler::{Mode, map_in_parallel, run_nvcc, run_nvrtc};

const EXPRESSIONS: &str = include_str!("../formats/expressions.cu");

const SOURCE: &str = r#"
#include <device_global.cuh>
struct Pair { int first; float second; };
DEVICE_GLOBAL(unsigned, COUNT);
DEVICE_GLOBAL(unsigned[4], BINS);
__constant__ unsigned weights[2] = {10, 20};
namespace physics { DEVICE_GLOBAL(Pair, STATE, {5, 0.5f}); __device__ int steps = 3; }
#if __CUDA_ARCH__ == 750 && !defined(__CUDACC_RTC__)
DEVICE_GLOBAL(char, BY_ARCH);
#else
DEVICE_GLOBAL(short, BY_ARCH);
#endif
static __device__ int x = 1;
namespace { __device__ int level; }
template <class T, int N> __device__ T table[N];

extern "C" __global__ void step() {
    atomicAdd(&COUNT, weights[1]);
    BINS[2] += x++;
    physics::STATE.first += physics::steps;
    BY_ARCH = level++ + table<unsigned, 2>[1];
}
"#;

fn get_architecture(gpu: &Gpu) -> AnyResult<u32> {
    let (major, minor) = gpu.native.compute_capability()?;
    Ok((10 * major + minor) as u32)
}

fn launch(gpu: &Gpu, image: &Image, kernel: &str) -> AnyResult {
    // SAFETY: these kernels take no arguments.
    Ok(unsafe { image.kernel(kernel)?.launch_builder(&gpu.queue)?.launch(ONE_THREAD) }?)
}

/// Returns what `work` writes to the C library's standard output, as a kernel's `printf` does.
fn capture_output(work: impl FnOnce() -> AnyResult) -> AnyResult<String> {
    let path = std::env::temp_dir().join(format!("device-global-output-{}", std::process::id()));
    let mut file = std::fs::File::options().read(true).write(true).create_new(true).open(&path)?;
    std::fs::remove_file(path)?;
    // SAFETY: both descriptors are open.
    let redirect = |descriptor| unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::dup2(descriptor, libc::STDOUT_FILENO);
    };
    let original = std::io::stdout().as_fd().try_clone_to_owned()?;
    redirect(file.as_raw_fd());
    let result = work();
    redirect(original.as_raw_fd());
    let mut output = String::new();
    file.rewind().and_then(|()| file.read_to_string(&mut output))?;
    result.map(|()| output)
}

/// Returns each case's name and result, and what the cases printed.
fn run_expressions(code: &[u8]) -> AnyResult<(Vec<(&'static str, f64)>, String)> {
    let gpu = Gpu::new()?;
    let (image, result) = (gpu.context.load(code)?, gpu.registry.declare("RESULT", &0_f64)?);
    let mut results = Vec::new();
    let output = capture_output(|| {
        for name in
            EXPRESSIONS.lines().filter_map(|line| line.strip_prefix("CASE(")?.split(',').next())
        {
            let kernel = image.kernel(&format!("case_{name}"))?;
            // SAFETY: these are the arguments of every case.
            unsafe {
                kernel.launch_builder(&gpu.queue)?.arg(&result).arg(&true).launch(ONE_THREAD)?
            };
            results.push((name, result.read(&gpu.queue)?));
        }
        Ok(gpu.native.synchronize()?)
    })?;
    gpu.finish().map(|()| (results, output))
}

#[test]
#[ignore = "needs a CUDA GPU, nvcc and NVRTC"]
fn expressions_give_the_results_of_plain_variables() -> AnyResult {
    let (architecture, plain) =
        (get_architecture(&Gpu::new()?)?, format!("#define PLAIN\n{EXPRESSIONS}"));
    let jobs = Mode::ALL.into_iter().flat_map(|mode| [(mode, &*plain), (mode, EXPRESSIONS)]);
    let images =
        map_in_parallel(jobs, |(mode, source)| mode.compile(source, architecture).unwrap());
    for (mode, [plain, ours]) in Mode::ALL.iter().zip(images.as_chunks().0) {
        let (expected, (results, output)) = (run_expressions(plain)?, run_expressions(ours)?);
        assert!(
            results.len() >= 40 && output.starts_with("2.50 ") && output.contains(" label "),
            "{output}"
        );
        assert_eq!((results[0], results[3]), (("conditional", 25.0), ("size_of_array", 1025.0)));
        assert_eq!((results, output), expected, "{mode:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a CUDA GPU, nvcc and NVRTC"]
fn constants_have_one_value_in_every_mode_and_in_graphs() -> AnyResult {
    let source = r#"
        #include <device_global.cuh>
        namespace filter { DEVICE_CONSTANT(int[3], TAPS, {1, 2, 3}); }
        DEVICE_CONSTANT(long long, BIAS);
        DEVICE_CONSTANT(char, UNUSED, 1);
        DEVICE_GLOBAL(int, SUM, 0);
        extern "C" __global__ void add() { for (int tap : filter::TAPS) SUM += tap + BIAS; }
    "#;
    let gpu = Gpu::new()?;
    let (queue, architecture) = (&gpu.queue, get_architecture(&gpu)?);
    let bias = gpu.registry.register(Declaration::new("BIAS", 8).constant())?.cast::<i64>()?;
    let codes = map_in_parallel(Mode::ALL, |mode| mode.compile(source, architecture).unwrap());
    let mut images = vec![gpu.context.load(&codes[0])?];
    let (taps, sum) = (
        gpu.context.find("filter::TAPS")?.cast::<[i32; 3]>()?,
        gpu.context.find("SUM")?.cast::<i32>()?,
    );
    taps.write_at(queue, 1, &[20])?;
    for code in &codes {
        images.push(gpu.context.load(code)?);
        images
            .push(gpu.context.load_with(code, &Manifest::names(["filter::TAPS", "BIAS", "SUM"]))?);
    }
    let launch_all = || images.iter().try_for_each(|image| launch(&gpu, image, "add"));
    launch_all()?;
    assert_eq!(sum.read(queue)?, 13 * 24);

    gpu.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    queue.writes().write(&bias, &100).write(&sum, &0).submit()?;
    launch_all()?;
    let graph = gpu.stream.end_capture(sys::CUgraphInstantiate_flags(0))?.unwrap();
    assert_eq!(get_error_kind(gpu.context.load(&codes[0])), ErrorKind::InUse);
    images.clear();
    taps.write(queue, &[2; 3])?;
    graph.launch()?;
    assert_eq!((sum.read(queue)?, bias.read(queue)?), (13 * 306, 100));
    drop(graph);
    launch(&gpu, &gpu.context.load(&codes[0])?, "add")?;
    assert_eq!(sum.read(queue)?, 14 * 306);
    gpu.finish()
}

#[test]
#[ignore = "needs a CUDA GPU of compute capability 8.0 or later, nvcc and NVRTC"]
fn every_form_shares_its_globals_and_keeps_its_variables() -> AnyResult {
    let gpu = Gpu::new()?;
    let (queue, registry, architecture) = (&gpu.queue, &gpu.registry, get_architecture(&gpu)?);
    let (count, bins) =
        (registry.declare("COUNT", &1_u32)?, registry.declare("BINS", &[0_u32; 4])?);
    let by_arch = registry.declare("BY_ARCH", &0_i16)?;
    let forms = [
        "-cubin",
        "-fatbin",
        "-fatbin -Xfatbin=-compress-all",
        "-fatbin -gencode=arch=compute_75,code=sm_75",
        "-cubin -rdc=true -dlink",
    ];
    let mut images = map_in_parallel(forms, |form| {
        run_nvcc(&[SOURCE], &format!("{form} -arch=sm_{architecture}"))
    });
    images.extend(map_in_parallel(Mode::ALL, |mode| mode.compile(SOURCE, architecture)));
    let form_count = images.len() as u32;

    for (index, bytes) in images.into_iter().enumerate() {
        let bytes = bytes?;
        let truncated = &bytes[..bytes.len() / 2];
        assert!(
            index > 4 || get_error_kind(gpu.context.load(truncated)) == ErrorKind::MalformedImage
        );
        let image = gpu.context.load(&bytes)?;
        let weights = image.variable::<[u32; 2]>("weights")?;
        image.variable::<i32>("level")?.write(queue, &40)?;
        gpu.context.find("table<unsigned, 2>")?.cast::<[u32]>()?.write_at(
            queue,
            1,
            &[index as u32],
        )?;
        for weight in [100, 200] {
            weights.write_at(queue, 1, &[weight])?;
            launch(&gpu, &image, "step")?;
        }
        assert_eq!(
            (image.variable::<i32>("x")?.read(queue)?, weights.read(queue)?),
            (3, [10, 200])
        );
        assert_eq!(gpu.context.find("physics::steps")?.cast::<i32>()?.read(queue)?, 3);
        assert_eq!(by_arch.read(queue)?, 41 + index as i16);
    }
    assert_eq!(
        (count.read(queue)?, bins.read(queue)?),
        (1 + 300 * form_count, [0, 0, 3 * form_count, 0])
    );
    let state = registry.find("physics::STATE")?.cast::<[u32; 2]>()?.read(queue)?;
    assert_eq!(state, [5 + 6 * form_count, 0.5_f32.to_bits()]);
    gpu.finish()
}

#[test]
#[ignore = "needs a CUDA GPU, nvcc and NVRTC"]
fn fills_slots_with_one_copy_for_each_side_of_a_constant() -> AnyResult {
    let declare = |range: std::ops::Range<u32>| {
        range.map(|index| format!("DEVICE_GLOBAL(int, G{index}, {index});")).collect::<String>()
    };
    let sum: String = (0..200).map(|index| format!("+ G{index}")).collect();
    let source = format!(
        "#include <device_global.cuh>\n{} __constant__ long long own = 7; {}
        extern \"C\" __global__ void add() {{ G0 = own {sum}; }}",
        declare(0..100),
        declare(100..200)
    );
    let architecture = get_architecture(&Gpu::new()?)?;
    for (mode, code) in
        map_in_parallel(Mode::ALL, |mode| (mode, mode.compile(&source, architecture)))
    {
        let gpu = Gpu::new()?;
        let image = gpu.context.load(code?)?;
        gpu.audit.take_calls();
        launch(&gpu, &image, "add")?;
        // One more for the initial values.
        let calls = gpu.audit.take_calls();
        assert!(
            calls[&Operation::Copy] <= 3 && !calls.contains_key(&Operation::Scatter),
            "{mode:?} {calls:?}"
        );
        assert_eq!(gpu.registry.find("G0")?.cast::<i32>()?.read(&gpu.queue)?, 7 + 199 * 100);
        gpu.finish()?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a CUDA GPU, nvcc and NVRTC"]
fn binds_a_module_by_the_names_of_its_globals() -> AnyResult {
    let architecture = get_architecture(&Gpu::new()?)?;
    for code in map_in_parallel(Mode::ALL, |mode| mode.compile(SOURCE, architecture)) {
        let (gpu, mut code) = (Gpu::new()?, code?);
        code.push(0);
        let module = gpu.native.load_module(Ptx::from_binary(code))?;
        let names =
            Manifest::names(["COUNT", "BINS", "physics::STATE", "BY_ARCH"]).allow_undeclared();
        // SAFETY: the module is of this context, and is adopted once.
        launch(&gpu, &unsafe { gpu.context.adopt_cudarc(&module, &names) }?, "step")?;
        assert_eq!(
            gpu.registry.find("physics::STATE")?.cast::<[i32]>()?.read_vec(&gpu.queue)?[0],
            8
        );
        assert_eq!(gpu.registry.find("COUNT")?.cast::<u32>()?.read(&gpu.queue)?, 20);
        gpu.finish()?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a CUDA GPU, nvcc and NVRTC"]
fn files_linked_without_separate_compilation_reach_their_own_globals_or_are_refused() -> AnyResult {
    let gpu = Gpu::new()?;
    let architecture = format!("-arch=sm_{}", get_architecture(&gpu)?);
    let create_source = |kernel, name| {
        format!(
            "#include <device_global.cuh>\nDEVICE_GLOBAL(int, {name}, 0); extern \"C\" __global__ void {kernel}() {{ {name} += sizeof \"{kernel}\"; }}"
        )
    };
    let sources = [create_source("a", "A"), create_source("bb", "B"), create_source("ccc", "A")];
    for compile in
        [|source: &str| run_nvcc(&[source], "-ptx"), |source: &str| run_nvrtc(source, &[])]
    {
        let files = map_in_parallel(&sources, |source| {
            String::from_utf8(compile(source).unwrap()).unwrap()
        });
        let link = |other: &str| {
            run_nvcc(&[&files[0], other], &format!("{architecture} -rdc=true -dlink -cubin"))
        };
        let image = gpu.context.load(link(&files[1])?)?;
        ["a", "bb"].into_iter().try_for_each(|kernel| launch(&gpu, &image, kernel))?;
        let read = |name| gpu.registry.find(name)?.cast::<i32>()?.read(&gpu.queue);
        assert_eq!((read("A")?, read("B")?), (2, 3));
        image.unload()?;
        assert!(gpu.context.load(link(&files[2])?).is_err());
    }
    gpu.finish()
}

#[test]
#[ignore = "needs a CUDA GPU and nvcc"]
fn unlinked_cubin_asks_to_be_linked() -> AnyResult {
    let gpu = Gpu::new()?;
    let source =
        "extern __device__ int f(); extern \"C\" __global__ void k(int* out) { *out = f(); }";
    let cubin =
        run_nvcc(&[source], &format!("-cubin -rdc=true -arch=sm_{}", get_architecture(&gpu)?))?;
    let error = gpu.context.load(cubin).and_then(|image| image.kernel("k")).unwrap_err();
    assert!(error.to_string().contains("link it first"), "{error}");
    gpu.finish()
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn loads_ptx_however_it_was_saved() -> AnyResult {
    let (gpu, text) = (Gpu::new()?, ptx(&[("X", 4)]));
    let value = gpu.registry.declare("X", &0_u32)?;
    let bytes = text.as_bytes();
    for saved in [
        [bytes, b"\0\n"].concat(),
        [b"// \xa9\n", bytes].concat(),
        format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
    ] {
        add(&gpu.context.load(saved)?, &gpu.queue, 0, 1)?;
    }
    assert_eq!(value.read(&gpu.queue)?, 3);
    gpu.finish()
}
