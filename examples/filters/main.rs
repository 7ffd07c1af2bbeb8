//! Sixteen threads convolve one picture, each with its own coefficients in the same global.
//! Exclusive use keeps them from overwriting each other's between the write and the launch.
//!
//! `cargo run --release --example filters [-- --compare]`
//!
//! `--compare` times that beside the same program with its coefficients in a buffer argument.

use std::time::{Duration, Instant};

use device_global::{ErrorKind, Global, Kernel, LaunchConfig, Queue, cuda, device_global, host};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const THREADS: usize = 16;
const SIDE: usize = 128;
const PIXELS: usize = SIDE * SIDE;
const TAPS: usize = 5;

type Filter = [i32; TAPS * TAPS];

device_global! {
    static PICTURE: [u8; PIXELS];
    static FILTER: Filter;
}

/// What one thread owns.
struct Worker {
    queue: Queue,
    filter: Filter,
    buffer: Global<Filter>,
    output: Global<[i32]>,
    expected: Vec<i32>,
}

impl Worker {
    fn with_global(&self, kernel: &Kernel) -> Result<()> {
        self.queue.exclusive(&[&FILTER], || {
            FILTER.write(&self.queue, &self.filter)?;
            let mut launch = kernel.launch_builder(&self.queue)?;
            // SAFETY: the kernel takes a pointer to an `int` for each pixel.
            unsafe { launch.arg(&self.output).launch(one_thread_a_pixel()) }
        })?;
        self.check_output()
    }

    fn with_buffer(&self, kernel: &Kernel) -> Result<()> {
        self.buffer.write(&self.queue, &self.filter)?;
        let mut launch = kernel.launch_builder(&self.queue)?;
        // SAFETY: the kernel takes a pointer to an `int` for each pixel, and one to a filter.
        unsafe { launch.arg(&self.output).arg(&self.buffer).launch(one_thread_a_pixel())? };
        self.check_output()
    }

    fn check_output(&self) -> Result<()> {
        if self.output.read_vec(&self.queue)? != self.expected {
            return Err(format!("{} differs from the CPU's", self.output.name()).into());
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let compare = match std::env::args_os().nth(1) {
        Some(argument) if argument != "--compare" => Err("usage: filters [--compare]")?,
        argument => argument.is_some(),
    };
    let image = match cuda::primary_context(0) {
        Ok(gpu) => {
            println!("running on the GPU: {}", gpu.name()?);
            cuda::attach(&gpu)?.load(include_str!("convolve.ptx"))?
        }
        Err(error) if error.kind() == ErrorKind::DriverMissing => {
            println!("running on the host back end ({error})");
            host::attach(&host::NativeContext::new(1))?.load(convolve_on_host())?
        }
        Err(error) => return Err(error.into()),
    };
    let context = image.context();
    let (with_global, with_buffer) = (image.kernel("with_global")?, image.kernel("with_buffer")?);

    // Other queues will read the picture, so wait until it has arrived.
    let picture = std::array::from_fn(|pixel| (((pixel / SIDE) * 3) ^ (pixel % SIDE * 5)) as u8);
    PICTURE.write_blocking(&context.create_queue(0)?, &picture)?;

    let mut workers = Vec::new();
    for thread in 0..THREADS {
        let filter = std::array::from_fn(|tap| ((thread + 1) * (tap + 1) % 17) as i32 - 8);
        workers.push(Worker {
            queue: context.create_queue(0)?,
            filter,
            buffer: context.registry().declare(&format!("buffer {thread}"), &[0; TAPS * TAPS])?,
            output: context.registry().declare_zeroed(&format!("output {thread}"), PIXELS)?,
            expected: convolve(&picture, &filter),
        });
    }

    let rounds = 20;
    run_threads(&workers, rounds, |worker| worker.with_global(&with_global))?;
    println!("all {} outputs of {THREADS} threads match the CPU's", THREADS * rounds);

    if compare {
        let (mut global, mut buffer, rounds) = (Vec::new(), Vec::new(), 100);
        for _ in 0..9 {
            global.push(run_threads(&workers, rounds, |worker| worker.with_global(&with_global))?);
            buffer.push(run_threads(&workers, rounds, |worker| worker.with_buffer(&with_buffer))?);
        }
        println!("time for each output (write, launch, read, check), median of 9 runs:");
        for (way, mut times) in [("one shared global", global), ("a buffer argument", buffer)] {
            times.sort();
            println!("  {way}: {:.1?}", times[4] / (THREADS * rounds) as u32);
        }
    }
    Ok(context.teardown()?)
}

/// Runs the rounds of each worker on a thread of its own, and gives the time for all.
fn run_threads(
    workers: &[Worker],
    rounds: usize,
    round: impl Fn(&Worker) -> Result<()> + Sync,
) -> Result<Duration> {
    let (start, round) = (Instant::now(), &round);
    std::thread::scope(|scope| {
        let spawn = |worker| scope.spawn(move || (0..rounds).try_for_each(|_| round(worker)));
        let threads: Vec<_> = workers.iter().map(spawn).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a worker panicked"))
    })?;
    Ok(start.elapsed())
}

fn one_thread_a_pixel() -> LaunchConfig {
    LaunchConfig::for_num_elems(PIXELS as u32)
}

fn convolve(picture: &[u8], filter: &[i32]) -> Vec<i32> {
    let wrapped = |position: usize| (position + SIDE - TAPS / 2) % SIDE;
    let mut output = vec![0; PIXELS];
    for (tap, weight) in filter.iter().enumerate() {
        for (y, sums) in output.chunks_mut(SIDE).enumerate() {
            let row = &picture[wrapped(y + tap / TAPS) * SIDE..];
            for (x, sum) in sums.iter_mut().enumerate() {
                *sum += weight * i32::from(row[wrapped(x + tap % TAPS)]);
            }
        }
    }
    output
}

/// `convolve.cu` for the host back end.
fn convolve_on_host() -> host::Module {
    fn apply(run: &host::Invocation, filter: host::Cells<i32>) -> device_global::Result<()> {
        let output = convolve(&run.global("PICTURE")?.to_vec(), &filter.to_vec());
        run.at(run.arg(0)?, PIXELS)?.write(0, &output);
        Ok(())
    }
    host::Module::new()
        .global("PICTURE", PIXELS)
        .global("FILTER", size_of::<Filter>())
        .kernel("with_global", |run| apply(run, run.global("FILTER")?))
        .kernel("with_buffer", |run| apply(run, run.at(run.arg(1)?, TAPS * TAPS)?))
}
