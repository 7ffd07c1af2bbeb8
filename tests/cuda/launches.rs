//! The ways of launching that only the bare back end takes, so these tests have no audit.

use device_global::Global;
use sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;

use super::*;

/// A ready image of `COUNT` and `kernels`, in a new context.
fn ready(kernels: &str) -> AnyResult<(Arc<CudaStream>, Queue, Image, Global<u32>)> {
    let (native, registry) = (CudaPlatform::new_context()?, Registry::new());
    let (stream, count) = (native.new_stream()?, registry.declare("COUNT", &0_u32)?);
    let context = cuda::builder(&native)?.registry(&registry).attach()?;
    let image = context.load(ptx(&[("COUNT", 4)]) + kernels)?;
    context.make_ready()?;
    Ok((stream.clone(), context.queue(&stream)?, image, count))
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_ready_launch_works_under_any_current_context_and_leaves_it() -> AnyResult {
    let (stream, queue, image, count) = ready("")?;
    for current in [stream.context().clone(), CudaPlatform::new_context()?] {
        current.bind_to_thread()?;
        add(&image, &queue, 0, 1)?;
        assert_eq!(current_context()?, current.cu_ctx());
    }
    assert_eq!(count.read(&queue)?, 2);
    Ok(queue.context().teardown()?)
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_graph_keeps_the_module_of_a_ready_launch() -> AnyResult {
    let (stream, queue, image, count) = ready("")?;
    stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    add(&image, &queue, 0, 1)?;
    let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0))?.expect("it is whole");
    image.unload()?;
    assert_eq!(queue.context().report()?.modules, 1);
    (0..3).try_for_each(|_| graph.launch())?;
    assert_eq!(count.read(&queue)?, 3);
    drop(graph);
    queue.context().teardown()?;
    assert!(queue.context().report()?.is_empty());
    Ok(())
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_kernel_gets_each_of_many_arguments() -> AnyResult {
    for len in [32, 33, 100] {
        let values: Vec<u32> = (1..=len).collect();
        let parameters: Vec<_> = values.iter().map(|n| format!(".param .u32 p{n}")).collect();
        let weigh = |n| format!("ld.param.u32 %v, [p{n}]; mad.lo.u32 %sum, %v, {n}, %sum;");
        let (_stream, queue, image, count) = ready(&format!(
            ".visible .entry weigh({}) {{ .reg .b32 %v, %sum; .reg .b64 %a; mov.u32 %sum, 0; {}
             ld.const.u64 %a, [COUNT]; st.global.u32 [%a], %sum; ret; }}",
            parameters.join(","),
            values.iter().map(weigh).collect::<String>(),
        ))?;
        let kernel = image.kernel("weigh")?;
        let mut launch = kernel.launch_builder(&queue)?;
        values.iter().for_each(|value| _ = launch.arg(value));
        // SAFETY: these are the kernel's arguments.
        unsafe { launch.launch(ONE_THREAD)? };
        assert_eq!(count.read(&queue)?, values.iter().map(|n| n * n).sum::<u32>());
        queue.context().teardown()?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a CUDA GPU of compute capability 9.0 or later"]
fn a_batch_follows_a_kernel_that_lets_its_dependents_start_early() -> AnyResult {
    const LATE_STORE: &str = ".version 7.8\n.target sm_90\n.address_size 64
        .visible .entry late(.param .u64 words) { .reg .pred %p; .reg .b64 %a, %end, %now;
        griddepcontrol.launch_dependents;
        mov.u64 %end, %clock64; add.u64 %end, %end, 2000000;
        AGAIN: mov.u64 %now, %clock64; setp.lt.u64 %p, %now, %end; @%p bra AGAIN;
        ld.param.u64 %a, [words]; st.global.u32 [%a], 1; ret; }";
    let (_stream, queue, ..) = ready("")?;
    let words = queue.context().registry().declare("WORDS", &[0_u32; 5])?;
    let late = queue.context().load(LATE_STORE)?.kernel("late")?;
    for round in 2..20 {
        // SAFETY: the kernel stores one word.
        unsafe { late.launch_builder(&queue)?.arg(&words).launch(ONE_THREAD)? };
        let (value, mut batch) = ([round], queue.writes());
        batch.write_at(&words, 0, &value).write_at(&words, 2, &value).write_at(&words, 4, &value);
        batch.submit()?;
        assert_eq!(words.read(&queue)?, [round, 0, round, 0, round]);
    }
    Ok(queue.context().teardown()?)
}
