//! Times the library beside plain driver calls. `docs/performance.md` describes the rows.
//!
//! `cargo bench --bench speed -- [--tsv FILE] [--rows ID,ID...]`

#[path = "../../tests/support/compiler.rs"]
mod compiler;
mod copies;
mod engine;
mod first_use;
mod kernels;
mod loading;
mod program;
#[path = "../support/mod.rs"]
mod support;
mod warm;

use std::fmt::Write;
use std::time::Duration;

use device_global::cuda;
use loading::Form;
use program::Gpu;
use support::driver::Slots;
use support::{AnyResult, Times, option, readable};

type Row = (&'static str, fn(&Gpu) -> AnyResult<Times>);

const ROWS: &[Row] = &[
    ("load-1", |gpu| loading::measure_load(gpu, Form::Cubin, 1, 201)),
    ("load-64", |gpu| loading::measure_load(gpu, Form::Cubin, 64, 101)),
    ("load-1000", |gpu| loading::measure_load(gpu, Form::Cubin, 1000, 31)),
    ("load-nvrtc-1000", |gpu| loading::measure_load(gpu, Form::NvrtcPtx, 1000, 31)),
    ("load-initialised-64", |gpu| loading::measure_load(gpu, Form::Initialisers, 64, 101)),
    ("cold-1000", loading::measure_cold_load),
    ("kernel-global", |gpu| kernels::measure_worst_kernel(gpu, false)),
    ("kernel-constant", |gpu| kernels::measure_worst_kernel(gpu, true)),
    ("shared-32", |gpu| loading::measure_shared_write(gpu, Form::Cubin, 32)),
    ("constant-1", |gpu| loading::measure_shared_write(gpu, Form::Constants, 1)),
    ("constant-2", |gpu| loading::measure_shared_write(gpu, Form::Constants, 2)),
    ("constant-32", |gpu| loading::measure_shared_write(gpu, Form::Constants, 32)),
    ("replay-9", engine::measure_replay),
    ("reset-1000", engine::measure_reset),
    ("snapshot-1000", engine::measure_snapshot),
    ("await-1", |gpu| engine::measure_await(gpu, Duration::from_micros(100), false)),
    ("await-cpu", |gpu| engine::measure_await(gpu, Duration::from_millis(5), true)),
    ("first-1", |gpu| first_use::first(gpu, 1, 1, Slots::Header, 101)),
    ("first-64", |gpu| first_use::first(gpu, 1, 64, Slots::Header, 41)),
    ("first-1000", |gpu| first_use::first(gpu, 1, 1000, Slots::Header, 15)),
    ("first-1000-listed", |gpu| first_use::first(gpu, 1, 1000, Slots::Listed, 9)),
    ("first-100k", |gpu| first_use::first(gpu, 100, 1000, Slots::Header, 3)),
    ("fresh-64", |_| first_use::fresh(64)),
    ("teardown-1000", first_use::teardown),
    ("launch", warm::launch),
    ("resolve-1", |gpu| warm::resolve(gpu, 1)),
    ("resolve-16", |gpu| warm::resolve(gpu, 16)),
    ("resolve-name", warm::resolve_name),
    ("write-1", |gpu| copies::write(gpu, 1)),
    ("write-8", |gpu| copies::write(gpu, 8)),
    ("write-64", |gpu| copies::write(gpu, 64)),
    ("read-1", |gpu| copies::read(gpu, 1)),
    ("read-64", |gpu| copies::read(gpu, 64)),
    ("exclusive-16", copies::exclusive),
    ("handle", warm::handle),
    ("upload-256m", copies::upload),
    ("zero-256m", first_use::zero),
];

fn main() -> AnyResult {
    let gpu = cuda::primary_context(0).map_err(Into::into).and_then(Gpu::warm);
    if let Some((side, image_path)) = option("cold-side").zip(option("image")) {
        return loading::run_cold_side(&gpu?, &side, &image_path);
    }
    if let Ok(gpu) = &gpu {
        println!("{}", gpu.native.name()?);
    }
    println!("{:19} {:>11} {:>11} {:>9}", "id", "ours", "baseline", "ratio");
    let (chosen, mut tsv) = (option("rows"), String::from("id\tours_ns\tbaseline_ns\tratio\n"));
    for &(id, measure) in ROWS {
        if chosen.as_ref().is_some_and(|chosen| chosen.split(',').all(|each| each != id)) {
            continue;
        }
        let is_absent = |error: &(dyn std::error::Error + 'static)| {
            error
                .downcast_ref::<device_global::Error>()
                .is_some_and(|error| error.kind() == device_global::ErrorKind::DriverMissing)
                || ["cannot run nvcc", "NVRTC cannot"]
                    .iter()
                    .any(|start| error.to_string().starts_with(start))
        };
        match gpu
            .as_ref()
            .map(|gpu| gpu.native.bind_to_thread().map_err(Into::into).and_then(|()| measure(gpu)))
        {
            Err(error) => println!("{id:19} cannot run here: {error}"),
            Ok(Err(error)) if is_absent(&*error) => println!("{id:19} cannot run here: {error}"),
            Ok(times) => {
                let times = times.map_err(|error| format!("{id}: {error}"))?;
                let (ours, baseline, ratio) =
                    (readable(times.ours), readable(times.baseline), times.ratio());
                println!("{id:19} {ours:>11} {baseline:>11} {ratio:>8.3}×");
                writeln!(tsv, "{id}\t{:.1}\t{:.1}\t{ratio:.3}", times.ours, times.baseline)?;
            }
        }
    }
    if let Some(path) = option("tsv") {
        std::fs::write(&path, tsv).map_err(|error| format!("cannot write {path}: {error}"))?;
    }
    Ok(())
}
