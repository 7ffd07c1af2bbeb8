//! A model of the library, and random sequences of steps to compare the two on any [`Platform`].
//!
//! The steps cover the public operations over two registries, three contexts, two devices, four
//! queues and six programs, with failing back-end calls. [`check`] runs them and requires that:
//!
//! - each call succeeds, or is refused, as the model says, and a retry after a fault is right;
//! - every value read equals the model's, with no waits but those that a user owes;
//! - a global has one instance for each (device, context), aligned and apart from all others;
//! - nothing is used before its initialisation, or released twice or while in use;
//! - hooks run once, and nothing is left after teardown.
//!
//! ```
//! use device_global::testing::model::Runner;
//! use device_global::testing::{HostPlatform, SteppedPlatform};
//!
//! Runner::new(20).run(|| SteppedPlatform::new(HostPlatform::LikeCuda)).unwrap();
//! ```

mod contexts;
mod expected;
mod generate;
mod images;
mod model_inputs;
mod order;
mod plan;
mod registries;
mod runner;
mod services;
mod state;
mod step;
mod sweep;
mod work;
mod world;

use std::fmt;

pub use self::generate::{step, steps, steps_from_bytes};
pub use self::runner::Runner;
pub use self::step::{At, Extent, Name, Options, Part, Step, Via, Work};
pub use self::sweep::{fail_each_call, fail_each_call_of_every_operation};
use self::world::{Stop, World};
use super::{Operation, Platform};

/// A sequence on which the library and the model disagree. It prints as a numbered list.
#[derive(Clone)]
#[non_exhaustive]
pub struct Failure {
    /// The sequence.
    pub steps: Vec<Step>,
    /// The index of the step that went wrong. Past the last, it was the final check.
    pub position: usize,
    /// What went wrong.
    pub problem: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.position < self.steps.len() {
            true => write!(f, "at step {}: {}", self.position, self.problem)?,
            false => write!(f, "at the end: {}", self.problem)?,
        }
        self.steps.iter().enumerate().try_for_each(|(at, step)| write!(f, "\n{at:4}  {step:?}"))
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Failure {}

/// Runs the steps on the library and the model, in fresh contexts and registries. Then it reads
/// every value and tears everything down. It gives the calls that [`Step::Fail`] failed.
pub fn check(platform: &dyn Platform, steps: &[Step]) -> Result<Vec<Operation>, Failure> {
    let violations = || platform.stepped().map(|stepped| stepped.violations()).unwrap_or_default();
    let (earlier, mut failed, mut position) = (violations().len(), Vec::new(), 0);
    platform.stepped().inspect(|stepped| stepped.drift(None));
    let mut run = || {
        let (mut world, mut fault) = (World::new(platform), None);
        for step in steps {
            if let Step::Fail(skip) = step {
                fault = Some(usize::from(*skip));
            } else {
                fault.take().inspect(|&skip| world.faults.fail_nth(skip));
                let result = world.run(step);
                failed.extend(world.faults.disarm());
                result?;
            }
            position += 1;
        }
        world.finish()
    };
    let result =
        crate::error::catch_panic("a step", || Ok(run())).unwrap_or_else(|panic| Err(panic.into()));
    let mut problem = match (result, violations().get(earlier)) {
        (Ok(()), None) => return Ok(failed),
        (_, Some(violation)) => violation.clone(),
        (Err(Stop::Wrong(problem)), _) => problem,
        (Err(Stop::Refused), _) => "a call was refused".into(),
    };
    if !failed.is_empty() {
        problem += &format!(" (the calls failed were {failed:?})");
    }
    Err(Failure { steps: steps.to_vec(), position, problem })
}
