//! A cellular automaton whose step kernel is recompiled with a new rule and swapped 100 times,
//! while its state stays in globals. The automaton is reversible, so no lost step could go unseen.
//!
//! `cargo run --release --example hot_reload`
//!
//! On a GPU it needs NVRTC, from the CUDA toolkit.

use std::process::ExitCode;

use device_global::{Context, ErrorKind, Image, LaunchConfig, cuda, device_global, host};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const WIDTH: usize = 1024;
const SWAPS: u8 = 100;
const STEPS_A_RULE: u32 = 10;

const ONE_LIVE_CELL: [u8; WIDTH] = {
    let mut cells = [0; WIDTH];
    cells[WIDTH / 2] = 1;
    cells
};

device_global! {
    static CELLS: [u8; WIDTH] = ONE_LIVE_CELL;
    static GENERATION: u32;
}

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("hot_reload: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run() -> Result<()> {
    let gpu = match cuda::primary_context(0) {
        Err(error) if error.kind() == ErrorKind::DriverMissing => {
            println!("running on the host back end ({error})");
            None
        }
        gpu => Some(gpu?),
    };
    let context = if let Some(gpu) = &gpu {
        println!("running on the GPU: {}", gpu.name()?);
        cuda::attach(gpu)?
    } else {
        host::attach(&host::NativeContext::new(1))?
    };
    let build = if gpu.is_some() { compile } else { step_on_host };
    let queue = context.create_queue(0)?;
    // What the library would allocate lazily is not to be taken for growth.
    context.make_ready()?;

    let (mut expected, mut first_memory) = (ONE_LIVE_CELL.to_vec(), None);
    let mut image = build(&context, 30)?;
    for swap in 0..=SWAPS {
        let rule = 30 + swap;
        if swap > 0 {
            // The new module sees the values that the old one left.
            std::mem::replace(&mut image, build(&context, rule)?).unload()?;
        }
        let step = image.kernel("step")?;
        for _ in 0..STEPS_A_RULE {
            let config = LaunchConfig::for_num_elems(WIDTH as u32);
            // SAFETY: the kernel takes no arguments, and runs as one block of `WIDTH` threads.
            unsafe { step.launch_builder(&queue)?.launch(config)? };
            expected = advance(&expected, rule);
        }

        let generation = GENERATION.read(&queue)?;
        if CELLS.read_vec(&queue)? != expected || generation != (u32::from(swap) + 1) * STEPS_A_RULE
        {
            return Err(format!("after {swap} swaps the state differs from the CPU's").into());
        }
        let report = context.report()?;
        let (modules, bytes) = (report.modules, report.block_bytes + report.staging_bytes);
        if swap % 20 == 0 {
            print!("swap {swap:3}: generation {generation:4}, modules {modules}, bytes {bytes}");
            if let Some(gpu) = &gpu {
                print!(", free on the GPU {} MiB", gpu.mem_get_info()?.0 >> 20);
            }
            println!();
        }
        if *first_memory.get_or_insert((modules, bytes)) != (modules, bytes) {
            return Err(format!("after {swap} swaps the memory has changed: {report}").into());
        }
    }
    println!("the state matched the CPU's through {SWAPS} swaps, and memory stayed flat");
    Ok(context.teardown()?)
}

/// Compiles `step.cu` with the rule as a constant, and loads it.
fn compile(context: &Context, rule: u8) -> Result<Image> {
    Ok(context.load(cuda::compile(include_str!("step.cu"), &[&format!("-DRULE={rule}")])?)?)
}

/// `step.cu` for the host back end.
fn step_on_host(context: &Context, rule: u8) -> Result<Image> {
    let module = host::Module::new().global("CELLS", WIDTH).global("GENERATION", 4);
    Ok(context.load(module.kernel("step", move |run| {
        let cells = run.global("CELLS")?;
        cells.write(0, &advance(&cells.to_vec(), rule));
        run.global::<u32>("GENERATION")?.add(0, 1);
        Ok(())
    }))?)
}

/// Bit 0 of a cell is its state, and bit 1 the one before.
fn advance(cells: &[u8], rule: u8) -> Vec<u8> {
    let state = |index: usize| cells[index % WIDTH] & 1;
    let next = |index: usize| {
        let neighbourhood = state(index + WIDTH - 1) * 4 + state(index) * 2 + state(index + 1);
        state(index) * 2 + (((rule >> neighbourhood) ^ (cells[index] >> 1)) & 1)
    };
    (0..WIDTH).map(next).collect()
}
