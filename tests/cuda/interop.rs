//! Working with the application's own contexts, streams, modules and memory.

use cudarc::driver::{PushKernelArg, result};
use cudarc::nvrtc::Ptx;
use device_global::backend::RawModule;
use device_global::{Manifest, Placement};

use super::*;

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_cudarc_module_is_adopted_by_its_bytes_or_by_a_list() -> AnyResult {
    let gpu = Gpu::new()?;
    let value = gpu.registry.declare("VALUE", &1_u32)?;
    gpu.registry.declare("WIDE", &[0_u32; 3])?;
    let text = ptx(&[("VALUE", 4), ("WIDE", 12)]);
    for manifest in [Manifest::discover(&text)?, Manifest::names(["VALUE", "WIDE"])] {
        let module = gpu.native.load_module(Ptx::from_src(&text))?;
        // SAFETY: the module is of this context, and the kernel gets its arguments.
        unsafe {
            let image = gpu.context.adopt_cudarc(&module, &manifest)?;
            let (function, _prepared) = (module.load_function("add")?, image.prepare(&gpu.queue)?);
            gpu.stream
                .launch_builder(&function)
                .arg(&0_u32)
                .arg(&0_u32)
                .arg(&10_u32)
                .launch(ONE_THREAD)?;
            add(&image, &gpu.queue, 0, 100)?;
        }
    }
    assert_eq!(value.read(&gpu.queue)?, 221);

    let module = gpu.native.load_module(Ptx::from_src(ptx(&[("VALUE", 8)])))?;
    // SAFETY: the module is of this context.
    let adopt =
        |name| unsafe { gpu.context.adopt_cudarc(&module, &Manifest::names([name])) }.unwrap_err();
    assert_eq!(
        (adopt("VALUE").kind(), adopt("VALUE").global()),
        (ErrorKind::Mismatch, Some("VALUE"))
    );
    assert_eq!(
        (adopt("VALEU").kind(), adopt("VALEU").global()),
        (ErrorKind::NotFound, Some("VALEU"))
    );
    gpu.finish()
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn raw_handles_share_the_state_of_cudarc_ones() -> AnyResult {
    let gpu = Gpu::new()?;
    let value = gpu.registry.declare("VALUE", &1_u32)?;
    value.write_blocking(&gpu.queue, &5)?;
    let (text, other) = (ptx(&[("VALUE", 4)]) + "\0", CudaPlatform::new_context()?);
    let foreign_stream = other.new_stream()?;
    gpu.native.bind_to_thread()?;
    // SAFETY: every handle outlives its use.
    unsafe {
        let context =
            cuda::builder_from_raw(gpu.native.cu_ctx())?.registry(&gpu.registry).attach()?;
        let queue = context.queue_from_raw(std::ptr::null_mut())?;
        let module = result::module::load_data(text.as_ptr().cast())?;
        let image = context.adopt(RawModule(module as usize), &Manifest::discover(&text)?)?;
        add(&image, &queue, 0, 1)?;
        assert_eq!(value.read(&queue)?, 6);
        image.unload()?;
        result::module::unload(module)?;
        assert_eq!(
            get_error_kind(context.queue_from_raw(foreign_stream.cu_stream())),
            ErrorKind::WrongContext
        );
    }
    assert_eq!(get_error_kind(gpu.context.queue(&foreign_stream)), ErrorKind::WrongContext);
    gpu.finish()
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn the_per_thread_stream_is_another_queue_on_each_thread() -> AnyResult {
    let gpu = Gpu::new()?;
    let queue = gpu.context.queue(&gpu.native.per_thread_stream())?;
    let count = gpu.registry.declare("COUNT", &0_u32)?;
    let increment = || count.write(&queue, &(count.read(&queue)? + 1));
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                (0..100).try_for_each(|_| queue.exclusive(&[&count], increment).map(drop)).unwrap()
            });
        }
    });
    assert_eq!(count.read(&gpu.queue)?, 800);
    gpu.finish()
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cudarc_slices_are_arguments_and_the_other_side_of_copies() -> AnyResult {
    let gpu = Gpu::new()?;
    let words = gpu.registry.declare("WORDS", &[0_u32; 6])?;
    let fill = gpu.load(&[])?.kernel("fill")?;
    for queue in [gpu.queue.clone(), gpu.context.create_queue(0)?] {
        let mut slice = gpu.stream.clone_htod(&[1_u32, 2, 3, 4])?;
        // SAFETY: the slice has the two words that are filled.
        unsafe {
            fill.launch_builder(&queue)?
                .arg(&mut slice)
                .arg(&2_u32)
                .arg(&9_u32)
                .launch(ONE_THREAD)?
        };
        words.copy_from_device(&queue, 2, &slice)?;
        assert_eq!(
            get_error_kind(words.copy_from_device(&queue, 3, &slice)),
            ErrorKind::OutOfBounds
        );
        words.copy_to_device(&queue, 1, &mut slice.slice_mut(..2))?;
        assert_eq!(gpu.stream.clone_dtoh(&slice)?, [0, 9, 3, 4]);
        assert_eq!(words.read(&queue)?, [0, 0, 9, 9, 3, 4]);
    }
    gpu.finish()
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn the_streams_that_use_or_free_a_slice_wait_for_a_copy_to_it() -> AnyResult {
    for (is_default, is_foreign) in [(false, false), (false, true), (true, false), (true, true)] {
        let gpu = Gpu::new()?;
        let words = gpu.registry.declare("WORDS", &[7_u32; 4])?;
        let home =
            if is_default { gpu.native.default_stream() } else { gpu.native.new_stream()? };
        // A second wrapper of the primary context, with no stream of its own.
        let foreign =
            cuda::builder(&cuda::primary_context(0)?)?.registry(&gpu.registry).attach()?;
        let queue = match is_foreign {
            // SAFETY: the stream outlives the queue.
            true => unsafe { foreign.queue_from_raw(gpu.stream.cu_stream())? },
            false => gpu.queue.clone(),
        };
        let reader = gpu.native.new_stream()?;
        let (mut slice, mut seen) = (home.alloc_zeros::<u32>(4)?, reader.alloc_zeros::<u32>(4)?);
        // The driver may load a kernel for its first copy, which would wait for the spin.
        reader.memcpy_dtod(&slice, &mut seen)?;

        let spin = Spin::start(&gpu)?;
        words.copy_to_device(&queue, 0, &mut slice)?;
        reader.memcpy_dtod(&slice, &mut seen)?;
        let events = [home.record_event(None)?, reader.record_event(None)?];
        std::thread::sleep(std::time::Duration::from_millis(20));
        let waits = events.each_ref().map(|event| !event.is_complete());
        spin.stop()?;
        assert_eq!((waits, reader.clone_dtoh(&seen)?), ([is_default, true], vec![7; 4]));
        gpu.finish()?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_view_is_initialised_and_outlives_removal_and_teardown() -> AnyResult {
    let gpu = Gpu::new()?;
    let words = gpu.registry.declare("WORDS", &[1_u32, 2, 3])?;
    let (mut view, other_stream) = (words.view(&gpu.queue)?, gpu.native.new_stream()?);
    assert_eq!(other_stream.clone_dtoh(&view)?, [1, 2, 3]);
    gpu.stream.memcpy_htod(&[4_u32, 5, 6], &mut view)?;
    assert_eq!(words.read(&gpu.queue)?, [4, 5, 6]);

    gpu.registry.unregister(&words)?;
    gpu.registry.declare("NEWCOMER", &[7_u32; 3])?.read(&gpu.queue)?;
    gpu.context.teardown()?;
    assert_eq!((gpu.stream.clone_dtoh(&view)?, gpu.audit.allocations().len()), (vec![4, 5, 6], 1));
    drop(view);
    gpu.audit.assert_all_released();
    Ok(())
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_write_takes_even_a_pinned_source_at_the_call() -> AnyResult {
    let gpu = Gpu::new()?;
    let spin = Spin::start(&gpu)?;
    let bytes = gpu.registry.declare_zeroed::<u8>("BYTES", 1 << 20)?;
    // SAFETY: the memory is filled before it is read.
    let mut pinned = unsafe { gpu.native.alloc_pinned::<u8>(1 << 20)? };
    let source = pinned.as_mut_slice()?;
    source.fill(1);
    bytes.write(&gpu.queue, source)?;
    for (byte, len) in [(2, 50_000), (3, 100)] {
        source.fill(byte);
        bytes.write_at(&gpu.queue, 0, &source[..len])?;
    }
    source.fill(4);
    let mut ordinary = vec![5; 50_000];
    bytes.write_at(&gpu.queue, 50_000, &ordinary)?;
    std::hint::black_box(&mut ordinary).fill(6);
    spin.stop()?;
    let parts = [(3, 100), (2, 49_900), (5, 50_000), (1, (1 << 20) - 100_000)];
    assert!(bytes.read_vec(&gpu.queue)? == parts.map(|(byte, len)| vec![byte; len]).concat());
    gpu.finish()
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_batch_of_large_writes_is_done_with_its_sources_when_it_returns() -> AnyResult {
    const LEN: usize = 300_001;
    let gpu = Gpu::new()?;
    let bytes = gpu.registry.declare_zeroed::<u8>("BYTES", 10 * LEN)?;
    // SAFETY: the memory is filled before it is read.
    let mut pinned = unsafe { gpu.native.alloc_pinned::<u8>(LEN)? };
    let (pinned, mut ordinary) = (pinned.as_mut_slice()?, vec![0; LEN]);
    for round in 1..10 {
        pinned.fill(round);
        ordinary.fill(round);
        let mut batch = gpu.queue.writes();
        for (part, source) in [&*pinned, &ordinary].repeat(5).into_iter().enumerate() {
            batch.write_at(&bytes, part * LEN, source);
        }
        batch.submit()?;
        pinned.fill(99);
        ordinary.fill(99);
        assert!(bytes.read_vec(&gpu.queue)? == vec![round; 10 * LEN]);
    }
    gpu.finish()
}

/// A kernel on the GPU's stream that polls a global.
struct Spin {
    flag: device_global::Global<u32>,
    other: Queue,
    _image: Image,
}

impl Spin {
    fn start(gpu: &Gpu) -> AnyResult<Self> {
        const POLL: &str = ".visible .entry poll() { .reg .pred %p; .reg .b32 %v; .reg .b64 %a;
            ld.const.u64 %a, [FLAG]; AGAIN: ld.volatile.global.u32 %v, [%a];
            setp.eq.u32 %p, %v, 0; @%p bra AGAIN; ret; }";
        let flag = gpu.registry.declare("FLAG", &0_u32)?;
        let image = gpu.context.load(ptx(&[("FLAG", 4)]) + POLL)?;
        let (poll, other) = (image.kernel("poll")?, gpu.context.create_queue(0)?);
        gpu.context.make_ready()?;
        // SAFETY: the kernel takes no arguments.
        unsafe { poll.launch_builder(&gpu.queue)?.launch(ONE_THREAD)? };
        Ok(Self { flag, other, _image: image })
    }

    fn stop(self) -> AnyResult {
        Ok(self.flag.write_blocking(&self.other, &1)?)
    }
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_polling_kernel_is_stopped_by_a_batch_from_another_queue() -> AnyResult {
    let gpu = Gpu::new()?;
    let scattered = gpu.registry.declare("SCATTERED", &[0_u32; 1024])?;
    let spin = Spin::start(&gpu)?;
    let running = gpu.queue.record()?;
    assert_eq!(spin.flag.read(&spin.other)?, 0);
    assert!(!running.is_complete()?);
    let mut batch = spin.other.writes();
    batch.write_at(&scattered, 1, &[1]).write_at(&scattered, 500, &[2]).write_at(
        &scattered,
        1000,
        &[3],
    );
    batch.write(&spin.flag, &1).submit()?;
    running.wait()?;
    assert_eq!(scattered.read(&spin.other)?.iter().sum::<u32>(), 6);
    drop(spin);
    gpu.finish()
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn the_callers_context_is_restored_and_memory_lies_in_its_owner() -> AnyResult {
    let gpus = [Gpu::on(CudaPlatform::new_context()?)?, Gpu::on(CudaPlatform::new_context()?)?];
    let callers = CudaPlatform::new_context()?;
    callers.bind_to_thread()?;
    for (round, gpu) in gpus.iter().cycle().take(4).enumerate() {
        let name = format!("G{round}");
        let global = gpu.registry.declare_zeroed::<u8>(&name, 3 << 20)?;
        add(&gpu.load(&[(&name, 3 << 20)])?, &gpu.queue, 0, 1)?;
        assert_eq!(get_error_kind(gpu.context.load("not PTX")), ErrorKind::MalformedImage);
        let broken = gpu.context.load(".version 7.0\n.target sm_50\nnonsense").unwrap_err();
        assert!(
            broken.kind() == ErrorKind::MalformedImage && broken.to_string().contains("line 3"),
            "{broken}"
        );
        let (mut owner, address) =
            (std::ptr::null_mut::<sys::CUctx_st>(), global.address(&gpu.queue)?);
        let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_CONTEXT;
        // SAFETY: this attribute is a context.
        unsafe {
            sys::cuPointerGetAttribute((&raw mut owner).cast(), attribute, address).result()?
        };
        assert_eq!((owner, current_context()?), (gpu.native.cu_ctx(), callers.cu_ctx()));
    }

    let primary = Gpu::new()?;
    let stays = |gpu: &Gpu| {
        let on_a_new_thread =
            || gpu.queue.synchronize().map(|()| !current_context().unwrap().is_null());
        std::thread::scope(|scope| scope.spawn(on_a_new_thread).join().unwrap())
    };
    assert_eq!((stays(&primary)?, stays(&gpus[0])?), (true, false));
    gpus.into_iter().chain([primary]).try_for_each(Gpu::finish)
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn the_host_can_use_pinned_and_shared_globals_in_place() -> AnyResult {
    let gpu = Gpu::new()?;
    for (name, placement) in [("PINNED", Placement::PinnedHost), ("SHARED", Placement::Shared)] {
        let global =
            gpu.registry.register(device_global::Declaration::new(name, 4).placement(placement))?;
        let image = gpu.load(&[(name, 4)])?;
        add(&image, &gpu.queue, 0, 7)?;
        gpu.queue.synchronize()?;
        // SAFETY: both kinds of memory are the host's too, and no work is running.
        assert_eq!(unsafe { *(global.address(&gpu.queue)? as *const u32) }, 7);
    }
    gpu.finish()
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_global_can_be_larger_than_4_gib() -> AnyResult {
    const WORDS: usize = (5 << 30) / 4;
    let gpu = Gpu::new()?;
    let huge = gpu.registry.declare_zeroed::<u32>("HUGE", WORDS)?;
    let kernel = gpu.load(&[("HUGE", 4 * WORDS)])?.kernel("add")?;
    huge.write_at(&gpu.queue, WORDS - 2, &[1, 2])?;
    let last = WORDS as u32 - 1;
    // SAFETY: the word is the global's last.
    unsafe {
        kernel.launch_builder(&gpu.queue)?.arg(&0_u32).arg(&last).arg(&5_u32).launch(ONE_THREAD)?
    };
    huge.copy_range_to(&gpu.queue, WORDS - 2..WORDS, &huge, 1)?;
    let (mut start, mut wrapped, mut end) = ([9; 3], [9; 2], [9; 3]);
    let mut reads = gpu.queue.reads();
    reads.read_at(&huge, 0, &mut start).read_at(&huge, WORDS - 2 - (1 << 30), &mut wrapped);
    reads.read_at(&huge, WORDS - 3, &mut end).wait()?;
    assert_eq!((start, wrapped, end), ([0, 1, 7], [0, 0], [0, 1, 7]));

    let impossible =
        gpu.registry.declare_zeroed::<u8>("IMPOSSIBLE", 1 << 40)?.address(&gpu.queue).unwrap_err();
    assert_eq!(
        (impossible.kind(), impossible.global()),
        (ErrorKind::OutOfMemory, Some("IMPOSSIBLE"))
    );
    drop(kernel);
    gpu.finish()
}
