//! What the benchmarks share: timing in turns, seeded numbers, and plain CUDA driver calls.

#![allow(dead_code, reason = "each benchmark uses a part")]

pub mod driver;

use std::time::Instant;

pub type AnyResult<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Median nanoseconds.
#[derive(Clone, Copy)]
pub struct Times {
    pub ours: f64,
    pub baseline: f64,
}

impl Times {
    pub fn ratio(self) -> f64 {
        self.baseline / self.ours
    }
}

/// The nanoseconds that `work` takes for each of the `count` operations in it.
pub fn time(count: usize, work: impl FnOnce() -> AnyResult) -> AnyResult<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_nanos() as f64 / count as f64)
}

/// Runs the two sides in turn, each first every other time, after one round of warming up.
pub fn in_turns(
    rounds: usize,
    mut ours: impl FnMut() -> AnyResult<f64>,
    mut baseline: impl FnMut() -> AnyResult<f64>,
) -> AnyResult<Times> {
    let mut samples = [Vec::new(), Vec::new()];
    for round in 0..=rounds {
        for side in [round % 2, 1 - round % 2] {
            let sample = if side == 0 { ours()? } else { baseline()? };
            samples[side].extend((round > 0).then_some(sample));
        }
    }
    let [ours, baseline] = samples.map(|mut samples| {
        samples.sort_by(f64::total_cmp);
        samples[samples.len() / 2]
    });
    Ok(Times { ours, baseline })
}

/// Runs `work` on each of `threads` threads at once. Gives the time from the first start to the last end.
pub fn on_threads(threads: usize, work: impl Fn(usize) -> AnyResult + Sync) -> AnyResult<f64> {
    let (waiting, work) = (&std::sync::atomic::AtomicUsize::new(threads), &work);
    let run = move |thread| {
        waiting.fetch_sub(1, std::sync::atomic::Ordering::SeqCst);
        while waiting.load(std::sync::atomic::Ordering::SeqCst) > 0 {
            std::thread::yield_now();
        }
        let start = Instant::now();
        work(thread).map(|()| (start, Instant::now()))
    };
    let spans = std::thread::scope(|scope| {
        let running: Vec<_> = (0..threads).map(|thread| scope.spawn(move || run(thread))).collect();
        running
            .into_iter()
            .map(|thread| thread.join().expect("a thread panicked"))
            .collect::<AnyResult<Vec<_>>>()
    })?;
    let (start, end) =
        (spans.iter().map(|span| span.0).min(), spans.iter().map(|span| span.1).max());
    Ok(end.zip(start).map_or(0.0, |(end, start)| (end - start).as_nanos() as f64))
}

pub fn readable(nanoseconds: f64) -> String {
    match nanoseconds {
        ..1e3 => format!("{nanoseconds:.1} ns"),
        ..1e6 => format!("{:.2} µs", nanoseconds / 1e3),
        _ => format!("{:.2} ms", nanoseconds / 1e6),
    }
}

/// The value after `--NAME` on the command line.
pub fn option(name: &str) -> Option<String> {
    std::env::args().skip_while(|argument| argument.strip_prefix("--") != Some(name)).nth(1)
}

/// Repeatable pseudo-random numbers.
pub struct Dice(pub u64);

impl Dice {
    pub fn next(&mut self) -> u64 {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 ^ (self.0 >> 29)).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 1
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.next() >> 16) as usize % limit
    }
}
