//! An engine that launches through cudarc itself.

use std::ptr::null_mut;

use cudarc::driver::{CudaFunction, DeviceRepr};
use cudarc::nvrtc::Ptx;
use device_global::{Declaration, Global, Placement};

use super::support::in_own_process;
use super::*;
use crate::compiler::run_nvcc;

const KERNELS: &str = r#"
    struct Padded { char first; unsigned second; };
    extern "C" __global__ void add() { COUNT += STEP; }
    extern "C" __global__ void add_padded(Padded padded) { COUNT += padded.first * padded.second; }
    extern "C" __global__ void fail() { FLAG = 7; __threadfence_system(); __trap(); }
"#;

/// Returns `COUNT`, the constant `STEP`, and a source that uses them.
pub fn declare_globals(gpu: &Gpu) -> AnyResult<(Global<u32>, Global<u32>, String)> {
    let count = gpu.registry.declare("COUNT", &0_u32)?;
    let step = gpu
        .registry
        .register(Declaration::new("STEP", 4).initial(1_u32.to_ne_bytes()).constant())?;
    gpu.registry.register(Declaration::new("FLAG", 4).placement(Placement::PinnedHost))?;
    // Run-time declarations of bytes are generated as bytes.
    let header = cuda::generate_header(&gpu.registry)?.replace("unsigned char[4]", "unsigned");
    Ok((count, step.cast()?, header + KERNELS))
}

pub fn launch(
    stream: &CudaStream,
    function: &CudaFunction,
) -> Result<(), cudarc::driver::DriverError> {
    // SAFETY: these kernels take no arguments.
    unsafe { stream.launch_builder(function).launch(ONE_THREAD) }.map(drop)
}

#[test]
#[ignore = "needs a CUDA GPU, nvcc and NVRTC"]
fn bound_module_launches_on_any_stream_for_as_long_as_it_lives() -> AnyResult {
    let gpu = Gpu::new()?;
    let ((count, step, source), other) = (declare_globals(&gpu)?, gpu.native.new_stream()?);
    let add = gpu.context.load_cudarc(cuda::compile(&source, &[])?)?.load_function("add")?;
    launch(&other, &add)?;
    // SAFETY: the kernel takes no arguments.
    unsafe { other.launch_builder(&add).launch_cooperative(ONE_THREAD) }?;
    assert_eq!(count.read(gpu.queue.after_cudarc(&other.record_event(None)?)?)?, 2);
    assert_eq!(get_error_kind(gpu.context.remove_associated_resources()), ErrorKind::InUse);
    assert_eq!(get_error_kind(gpu.registry.unregister(&count)), ErrorKind::InUse);

    let misspelt = cuda::compile(&source.replace("COUNT", "CUONT"), &[])?;
    assert_eq!(get_error_kind(gpu.context.load_cudarc(misspelt)), ErrorKind::Undeclared);
    step.write(&gpu.queue, &10)?;
    let (major, minor) = gpu.native.compute_capability()?;
    let cubin = run_nvcc(&[&source], &format!("-cubin -arch=sm_{major}{minor}"))?;
    let reloaded = gpu.context.load_cudarc(Ptx::from_binary(cubin))?.load_function("add")?;
    launch(&gpu.stream, &add).and(launch(&gpu.stream, &reloaded))?;
    assert_eq!(pollster::block_on(count.enqueue_read(&gpu.queue)?)?, 22);
    drop((add, reloaded));
    gpu.context.remove_associated_resources()?;
    assert_eq!((gpu.context.report()?.modules, count.read(&gpu.queue)?), (0, 0));
    gpu.finish()
}

#[test]
#[ignore = "needs a CUDA GPU and NVRTC"]
fn launch_takes_device_repr_arguments() -> AnyResult {
    #[repr(C)]
    struct Padded(u8, u32);
    // SAFETY: it is the kernel's struct.
    unsafe impl DeviceRepr for Padded {}
    let gpu = Gpu::new()?;
    let (count, _, source) = declare_globals(&gpu)?;
    let kernel = gpu.context.load(cuda::compile(&source, &[])?)?.kernel("add_padded")?;
    // SAFETY: this is the kernel's argument.
    unsafe { kernel.launch_builder(&gpu.queue)?.arg_repr(&Padded(6, 7)).launch(ONE_THREAD) }?;
    assert_eq!(count.read(&gpu.queue)?, 42);
    gpu.finish()
}

#[test]
#[ignore = "needs a CUDA GPU with a driver for 12.4, and NVRTC"]
fn stream_of_green_context_uses_the_primary_values() -> AnyResult {
    let gpu = Gpu::new()?;
    let (count, step, source) = declare_globals(&gpu)?;
    let kernel = gpu.context.load(cuda::compile(&source, &[])?)?.kernel("add")?;
    let (device, mut green, mut stream, mut context) =
        (gpu.native.cu_device(), null_mut(), null_mut(), null_mut());
    // SAFETY: the calls are as the driver documents, and the stream outlives its queue.
    unsafe {
        let (mut resource, mut description) = (std::mem::zeroed(), null_mut());
        sys::cuDeviceGetDevResource(
            device,
            &mut resource,
            sys::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM,
        )
        .result()?;
        sys::cuDevResourceGenerateDesc(&mut description, &mut resource, 1).result()?;
        sys::cuGreenCtxCreate(&mut green, description, device, 1).result()?;
        sys::cuGreenCtxStreamCreate(&mut stream, green, 1, 0).result()?;
        sys::cuCtxFromGreenCtx(&mut context, green).result()?;
        assert_eq!(get_error_kind(cuda::builder_from_raw(context)), ErrorKind::WrongContext);
        let queue = gpu.context.queue_from_raw(stream)?;
        step.write(queue.after([&count.write(&gpu.queue, &40)?])?, &2)?;
        kernel.launch_builder(&queue)?.launch(ONE_THREAD)?;
        assert_eq!(count.read(gpu.queue.after([&queue.record()?])?)?, 42);
        drop(queue);
        gpu.finish()?;
        sys::cuStreamDestroy_v2(stream).result().and(sys::cuGreenCtxDestroy(green).result())?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a CUDA GPU and NVRTC"]
fn trap_wakes_futures_and_leaves_the_pinned_flag_readable() {
    in_own_process(|| -> AnyResult {
        let gpu = Gpu::new()?;
        let (count, _, source) = declare_globals(&gpu)?;
        let module = gpu.context.load_cudarc(cuda::compile(&source, &[])?)?;
        let flag = gpu.registry.find("FLAG")?.cast::<u32>()?.host_view(&gpu.queue)?;
        launch(&gpu.stream, &module.load_function("fail")?)?;
        let read = count.enqueue_read(&gpu.queue).and_then(pollster::block_on);
        assert_eq!((get_error_kind(read), flag.load()?), (ErrorKind::DeviceFault, 7));
        assert_eq!(
            (get_error_kind(gpu.context.teardown()), flag.load()?),
            (ErrorKind::DeviceFault, 7)
        );
        Ok(())
    });
}
