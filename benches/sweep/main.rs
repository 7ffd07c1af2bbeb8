//! Times a seeded sample of every operation, interface, size, count and number of threads, each
//! beside the plain driver calls that do the same. `docs/performance.md` describes it.
//!
//! `cargo bench --features capi,opencl --bench sweep --
//!     [--backend cuda|opencl|host] [--cases N] [--seed N] [--tsv FILE]
//!     [--only OPERATION,INTERFACE,BYTES,GLOBALS,THREADS[+...]]`

mod cases;
mod images;
mod interfaces;
mod plain;
#[path = "../support/mod.rs"]
mod support;

use std::fmt::Write;

use cases::{Case, OPERATIONS};
use interfaces::INTERFACES;
use support::{AnyResult, Dice, Times, option, readable};

const MAX_BYTES: usize = 256 << 20;

/// A number from `low` to `high` whose logarithm is uniform.
fn spread(dice: &mut Dice, low: usize, high: usize) -> usize {
    let fraction = dice.below(1001) as f64 / 1000.0;
    (low as f64 * (high as f64 / low as f64).powf(fraction)).round() as usize
}

fn draw(dice: &mut Dice, number: usize) -> Case {
    let operation = OPERATIONS[number % OPERATIONS.len()];
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    // Half of the cases are of the small values that globals usually hold.
    let largest = if dice.below(2) == 0 { 4096 } else { MAX_BYTES };
    let bytes = spread(dice, 4, largest);
    let globals = spread(dice, 1, (MAX_BYTES / bytes).min(100_000));
    let threads =
        if operation.is_threaded() { spread(dice, 1, cores.min(16).min(globals)) } else { 1 };
    Case {
        operation,
        interface: INTERFACES[number / OPERATIONS.len() % INTERFACES.len()],
        bytes,
        globals,
        images: spread(dice, globals.div_ceil(1000), globals.min(1000)),
        threads,
        seed: dice.next(),
    }
}

/// Reads a case such as `Write,C,1000,1,1`.
fn parse(text: &str) -> Option<Case> {
    fn named<T: Copy + std::fmt::Debug>(all: &[T], name: &str) -> Option<T> {
        all.iter().copied().find(|each| format!("{each:?}") == name)
    }
    let mut fields = text.split(',');
    let (operation, interface) =
        (named(&OPERATIONS, fields.next()?)?, named(&INTERFACES, fields.next()?)?);
    let mut number = |least| fields.next()?.parse().ok().filter(|&number| number >= least);
    let (bytes, globals, threads) = (number(4)?, number(1)?, number(1)?);
    let case = Case { operation, interface, bytes, globals, images: 1, threads, seed: 1999 };
    (threads <= globals).then_some(case)
}

fn describe(case: &Case, times: &Times) -> String {
    let (ours, plain) = (readable(times.ours), readable(times.baseline));
    format!("{:8.2}×  {ours:>10} against {plain:>10}  {case}", times.ratio())
}

fn main() -> AnyResult {
    let number = |name, default| option(name).map_or(Ok(default), |text| text.parse::<usize>());
    let driver = plain::open(option("backend").as_deref())?;
    println!("{}", driver.name());
    if let Some(chosen) = option("only") {
        return chosen.split('+').try_for_each(|text| {
            let case = parse(text).ok_or_else(|| format!("{text:?} is not a case"))?;
            let times = case.measure(&*driver)?.ok_or("the driver has no modules")?;
            println!("{}", describe(&case, &times));
            Ok(())
        });
    }
    let mut tsv = String::from(
        "operation\tinterface\tbytes\tglobals\timages\tthreads\tours_ns\tplain_ns\tratio\n",
    );
    let (mut dice, mut results) = (Dice(number("seed", 1)? as u64), Vec::new());
    for number in 0..number("cases", 6 * OPERATIONS.len())? {
        let case = draw(&mut dice, number);
        let Some(times) = case.measure(&*driver).map_err(|error| format!("{case}: {error}"))?
        else {
            continue;
        };
        let Case { operation, interface, bytes, globals, images, threads, .. } = case;
        let (ours, plain, ratio) = (times.ours, times.baseline, times.ratio());
        writeln!(
            tsv,
            "{operation:?}\t{interface:?}\t{bytes}\t{globals}\t{images}\t{threads}\t{ours:.0}\t{plain:.0}\t{ratio:.3}"
        )?;
        results.push((case, times));
    }
    results.sort_by(|left, right| left.1.ratio().total_cmp(&right.1.ratio()));
    let under = results.iter().filter(|(_, times)| times.ratio() < 0.8).count();
    println!("{} cases, {under} under 0.8×; the worst:", results.len());
    for (case, times) in results.iter().take(12) {
        println!("{}", describe(case, times));
    }
    println!("the lowest, median and highest ratio of each operation:");
    for operation in OPERATIONS {
        let ratios: Vec<_> = results
            .iter()
            .filter(|(case, _)| case.operation == operation)
            .map(|(_, times)| times.ratio())
            .collect();
        if let (Some(low), Some(high)) = (ratios.first(), ratios.last()) {
            println!(
                "{:14} {low:8.2} {:8.2} {high:8.2}",
                format!("{operation:?}"),
                ratios[ratios.len() / 2]
            );
        }
    }
    cases::print_growth(&*driver)?;
    option("tsv").map_or(Ok(()), |path| Ok(std::fs::write(path, tsv)?))
}
