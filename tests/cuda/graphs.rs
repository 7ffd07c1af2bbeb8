//! Graph capture.

use cudarc::driver::CudaGraph;
use sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;

use super::*;

fn capture(gpu: &Gpu, work: impl FnOnce() -> AnyResult) -> AnyResult<CudaGraph> {
    gpu.stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let result = work();
    let graph = gpu.stream.end_capture(sys::CUgraphInstantiate_flags(0));
    result?;
    Ok(graph?.expect("the capture is whole"))
}

fn release_after(graph: CudaGraph, gpu: Gpu) -> AnyResult {
    drop(graph);
    gpu.finish()
}

/// The driver lets go of a graph's resources on a thread of its own, a little later.
#[test]
#[ignore = "needs a CUDA GPU"]
fn teardown_right_after_a_graph_is_destroyed_leaves_nothing() -> AnyResult {
    for round in 0..200 {
        let gpu = Gpu::new()?;
        gpu.registry.declare("COUNT", &0_u32)?;
        let image = gpu.load(&[("COUNT", 4)])?;
        let graph = capture(&gpu, || Ok(add(&image, &gpu.queue, 0, 1)?))?;
        (0..round % 3).try_for_each(|_| graph.launch())?;
        release_after(graph, gpu)?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_first_use_in_a_capture_initialises_once() -> AnyResult {
    let gpu = Gpu::new()?;
    let (count, step) =
        (gpu.registry.declare("COUNT", &0_u32)?, gpu.registry.declare("STEP", &[1_u32; 100_000])?);
    let image = gpu.load(&[("COUNT", 4), ("STEP", 400_000)])?;
    let graph =
        capture(&gpu, || Ok(add(&image, &gpu.queue, 0, 1).and(add(&image, &gpu.queue, 1, 2))?))?;
    assert_eq!(count.read(&gpu.queue)?, 0);
    (0..3).try_for_each(|_| graph.launch())?;
    assert_eq!((count.read(&gpu.queue)?, &step.read_vec(&gpu.queue)?[..2]), (3, &[7, 1][..]));
    drop(image);
    release_after(graph, gpu)
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn captured_writes_replay_the_captured_values() -> AnyResult {
    let gpu = Gpu::new()?;
    let words = gpu.registry.declare_zeroed::<u32>("WORDS", 300_000)?;
    gpu.context.make_ready()?;
    let graph = capture(&gpu, || {
        let mut source = vec![1; 300_000];
        let written = words.write(&gpu.queue, &source)?;
        assert_eq!(get_error_kind(written.wait()), ErrorKind::Capturing);
        source.fill(2);
        words.write_at(gpu.queue.after([&written])?, 0, &source[..1])?;
        let mut batch = gpu.queue.writes();
        batch.write_at(&words, 10, &source[..3]).write_at(&words, 20, &source[..2]);
        batch.write_at(&words, 30, &source[..5]).write_at(&words, 31, &[7]).submit()?;
        source.fill(3);
        Ok(())
    })?;
    for _ in 0..2 {
        words.write(&gpu.queue, &vec![9; 300_000])?;
        graph.launch()?;
        assert_eq!(words.read_vec(&gpu.queue)?.iter().sum::<u32>(), 300_000 + 10 + 6);
    }
    release_after(graph, gpu)
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_graph_keeps_its_module_and_memory_through_unload_and_teardown() -> AnyResult {
    let gpu = Gpu::new()?;
    let count = gpu.registry.declare("COUNT", &10_u32)?;
    let image = gpu.load(&[("COUNT", 4)])?;
    let graph = capture(&gpu, || Ok(add(&image, &gpu.queue, 0, 1)?))?;
    assert_eq!(get_error_kind(gpu.context.remove_associated_resources()), ErrorKind::InUse);
    gpu.registry.declare("FILLER", &0_u32)?.read(&gpu.queue)?;
    add(&image, &gpu.queue, 0, 100)?;
    let address = count.address(&gpu.queue)?;
    image.unload()?;
    gpu.registry.unregister(&count)?;
    let newcomer = gpu.registry.declare("NEWCOMER", &[5_u32; 3])?;
    newcomer.address(&gpu.queue)?;
    graph.launch()?;
    assert_eq!(newcomer.read(&gpu.queue)?, [5; 3]);

    gpu.context.teardown()?;
    graph.launch()?;
    gpu.stream.synchronize()?;
    let mut seen = [0_u32];
    // SAFETY: the graph keeps the address alive.
    unsafe { cudarc::driver::result::memcpy_dtoh_sync(&mut seen, address)? };
    assert_eq!((seen, gpu.context.report()?.modules), ([112], 1));
    release_after(graph, gpu)
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn nothing_breaks_a_capture_on_this_thread_or_another() -> AnyResult {
    let gpu = Gpu::new()?;
    let (count, doomed) =
        (gpu.registry.declare("COUNT", &0_u32)?, gpu.registry.declare("DOOMED", &1_u32)?);
    let (image, dropped) = (gpu.load(&[("COUNT", 4)])?, gpu.load(&[])?);
    let other = gpu.context.create_queue(0)?;
    doomed.address(&gpu.queue)?;
    let graph = capture(&gpu, || {
        add(&image, &gpu.queue, 0, 1)?;
        let refusals = [
            get_error_kind(count.read(&gpu.queue)),
            get_error_kind(count.write_blocking(&gpu.queue, &1)),
            get_error_kind(gpu.queue.synchronize()),
            get_error_kind(gpu.queue.exclusive(&[&count], || Ok(()))),
        ];
        assert_eq!(refusals, [ErrorKind::Capturing; 4]);
        let elsewhere = |name: &str| -> device_global::Result<()> {
            let refusals = [
                get_error_kind(image.unload()),
                get_error_kind(gpu.context.teardown()),
                get_error_kind(gpu.context.remove_associated_resources()),
            ];
            assert_eq!(refusals, [ErrorKind::Capturing; 3]);
            let fresh = gpu.registry.declare(name, vec![3_u32; 1 << 20].as_slice())?;
            add(&gpu.context.load(ptx(&[(name, 4 << 20)]))?, &gpu.context.create_queue(0)?, 0, 0)?;
            other.exclusive(&[&fresh], || fresh.write_at(&other, 1, &[4]))?;
            assert_eq!(fresh.read_vec(&other)?[..3], [3, 4, 3]);
            gpu.context.make_ready()?;
            gpu.context.report().map(drop)
        };
        elsewhere("HERE")?;
        std::thread::scope(|scope| scope.spawn(|| elsewhere("THERE")).join().unwrap())?;
        gpu.registry.unregister(&doomed)?;
        drop(dropped);
        Ok(add(&image, &gpu.queue, 0, 1)?)
    })?;
    graph.launch()?;
    assert_eq!(count.read(&gpu.queue)?, 2);
    gpu.context.make_ready()?;
    assert_eq!(
        gpu.context.report()?.modules,
        1,
        "what was dropped during the capture is released later"
    );
    release_after(graph, gpu)
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_guard_dropped_during_a_capture_defers_teardown() -> AnyResult {
    let gpu = Gpu::new()?;
    gpu.registry.declare("COUNT", &0_u32)?;
    let image = gpu.load(&[("COUNT", 4)])?;
    let graph = capture(&gpu, || {
        add(&image, &gpu.queue, 0, 1)?;
        drop(gpu.context.teardown_on_drop());
        Ok(())
    })?;
    assert_eq!(get_error_kind(gpu.queue.resolve("COUNT")), ErrorKind::TornDown);
    graph.launch()?;
    release_after(graph, gpu)
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn drops_and_loads_do_not_break_capture_on_unknown_stream() -> AnyResult {
    let (gpu, stream) = (Gpu::new()?, cuda::primary_context(0)?.new_stream()?);
    let count = gpu.registry.declare("COUNT", &0_u32)?;
    let (image, mut slice) = (gpu.load(&[("COUNT", 4)])?, stream.alloc_zeros::<u32>(1)?);
    add(&image, &gpu.queue, 0, 1)?;
    let address = cudarc::driver::DevicePtrMut::device_ptr_mut(&mut slice, &stream).0;
    stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    // SAFETY: the slice has these bytes.
    unsafe { sys::cuMemsetD8Async(address, 1, 4, stream.cu_stream()).result()? };
    drop((image, gpu.context.create_queue(0)?, gpu.queue.record()?));
    let reloaded = gpu.load(&[("COUNT", 4)])?;
    add(&reloaded, &gpu.queue, 0, 1)?;
    assert_eq!((gpu.context.report()?.modules, count.read(&gpu.queue)?), (1, 2));
    stream
        .end_capture(sys::CUgraphInstantiate_flags(0))?
        .expect("the capture is whole")
        .launch()?;
    assert_eq!(stream.clone_dtoh(&slice)?, [0x0101_0101]);
    gpu.finish()
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn teardown_is_refused_while_another_thread_captures_its_per_thread_stream() -> AnyResult {
    let (gpu, barrier) = (Gpu::new()?, std::sync::Barrier::new(2));
    let stream = gpu.native.per_thread_stream();
    let _queue = gpu.context.queue(&stream)?;
    let (refusal, ended) = std::thread::scope(|scope| {
        let capture = scope.spawn(|| {
            let began = stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL);
            barrier.wait();
            barrier.wait();
            began.and_then(|()| stream.end_capture(sys::CUgraphInstantiate_flags(0)).map(drop))
        });
        barrier.wait();
        let refusal = gpu.context.teardown();
        barrier.wait();
        (refusal, capture.join().unwrap())
    });
    ended?;
    assert_eq!(get_error_kind(refusal), ErrorKind::Capturing);
    gpu.finish()
}
