//! Runs many seeded sequences, and shrinks the first that fails.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};

use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::{Config, RngAlgorithm, TestCaseError, TestRng, TestRunner};

use super::{Failure, check, steps};
use crate::testing::Platform;

/// Checks random sequences. Sequence `n` depends only on the number `seed + n`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Runner {
    /// How many sequences are run.
    pub sequences: u64,
    /// The number of the first.
    pub seed: u64,
    /// How many threads share them, each with a platform of its own.
    pub threads: u64,
    /// The most steps in a sequence.
    pub steps: usize,
}

/// Reads a number from the environment.
///
/// # Panics
/// If the variable is set to anything else.
fn setting(name: &str) -> Option<u64> {
    let text = std::env::var_os(name)?;
    let number = text.to_str().and_then(|text| text.parse().ok());
    Some(number.unwrap_or_else(|| panic!("{name} is {text:?}, which is not a number")))
}

impl Runner {
    /// Runs this many sequences of up to 60 steps, from seed 0, on one thread.
    pub fn new(sequences: u64) -> Self {
        Self { sequences, seed: 0, threads: 1, steps: 60 }
    }

    /// Takes what is set of `DEVICE_GLOBAL_SEQUENCES`, `DEVICE_GLOBAL_SEED` and
    /// `DEVICE_GLOBAL_THREADS`.
    ///
    /// # Panics
    /// If one of them is not a number.
    #[must_use]
    pub fn with_environment(self) -> Self {
        Self {
            sequences: setting("DEVICE_GLOBAL_SEQUENCES").unwrap_or(self.sequences),
            seed: setting("DEVICE_GLOBAL_SEED").unwrap_or(self.seed),
            threads: setting("DEVICE_GLOBAL_THREADS").unwrap_or(self.threads),
            ..self
        }
    }

    /// Runs the sequences, and gives the number of steps run. A failure is shrunk, and its problem
    /// names the seed.
    pub fn run<P: Platform>(&self, platform: impl Fn() -> P + Sync) -> Result<u64, Failure> {
        let (next, steps_run) = (AtomicU64::new(0), AtomicU64::new(0));
        let work = || {
            let platform = platform();
            loop {
                let number = next.fetch_add(1, Ordering::Relaxed);
                if number >= self.sequences {
                    return Ok(());
                }
                let stop_others = || next.store(self.sequences, Ordering::Relaxed);
                let steps = self.run_one(&platform, self.seed.wrapping_add(number), stop_others)?;
                steps_run.fetch_add(steps, Ordering::Relaxed);
            }
        };
        std::thread::scope(|scope| {
            let others: Vec<_> = (1..self.threads).map(|_| scope.spawn(work)).collect();
            let join = |other: std::thread::ScopedJoinHandle<'_, _>| {
                other.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload))
            };
            others.into_iter().fold(work(), |result, other| result.and(join(other)))
        })?;
        Ok(steps_run.into_inner())
    }

    fn run_one(
        &self,
        platform: &dyn Platform,
        seed: u64,
        on_failure: impl Fn(),
    ) -> Result<u64, Failure> {
        let config =
            Config { failure_persistence: None, max_shrink_iters: 20_000, ..Config::default() };
        let random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4));
        let mut runner = TestRunner::new_with_rng(config, random);
        let tree = steps(self.steps).new_tree(&mut runner).expect("the strategy rejects nothing");
        let (count, last) = (tree.current().len() as u64, RefCell::new(None));
        // The last failure is the smallest, and it is kept because a real driver may not repeat it.
        drop(runner.run_one(tree, |steps| {
            check(platform, &steps).map(drop).map_err(|failure| {
                on_failure();
                last.replace(Some(failure));
                TestCaseError::fail("the library and the model disagree")
            })
        }));
        last.into_inner().map_or(Ok(count), |failure| {
            Err(Failure { problem: format!("{} (seed {seed})", failure.problem), ..failure })
        })
    }
}
