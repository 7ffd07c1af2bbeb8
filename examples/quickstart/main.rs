//! The entropy of a file. One module counts its bytes into a global, and another reads that global.
//!
//! `cargo run --release --example quickstart [FILE]`

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::process::ExitCode;

use device_global::{Context, ErrorKind, Image, LaunchConfig, cuda, device_global, host};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The file goes to the device in pieces, so its size does not matter.
const PIECE_BYTES: usize = 4 << 20;

/// 167 is odd, so no two byte values share a bin.
const TABLE: [u8; 256] = {
    let (mut table, mut byte) = ([0; 256], 0);
    while byte < 256 {
        table[byte] = (167 * byte + 13) as u8;
        byte += 1;
    }
    table
};

device_global! {
    static PERMUTATION: [u8; 256] = TABLE;
    static HISTOGRAM: [u64; 256];
    static ENTROPY: f64;
    static PIECE: [u8; PIECE_BYTES];
}

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("quickstart: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run() -> Result<()> {
    let path = match std::env::args_os().nth(1) {
        Some(path) => PathBuf::from(path),
        None => std::env::current_exe()?,
    };
    let unreadable = |error| format!("cannot read {}: {error}", path.display());
    let file = File::open(&path).map_err(unreadable)?;

    let (context, counting, summing) = load_modules()?;
    let queue = context.create_queue(0)?;
    let (histogram, entropy) = (counting.kernel("histogram")?, summing.kernel("entropy")?);

    let (mut piece, mut expected) = (Vec::with_capacity(PIECE_BYTES), [0; 256]);
    while (&file).take(PIECE_BYTES as u64).read_to_end(&mut piece).map_err(unreadable)? > 0 {
        PIECE.write_at_blocking(&queue, 0, &piece)?;
        let len = piece.len() as u32;
        // SAFETY: the kernel takes a pointer to bytes and their number.
        unsafe { histogram.launch_builder(&queue)?.arg(&PIECE).arg(&len).launch(grid(256, 256))? };
        count(&piece, &TABLE, &mut expected);
        piece.clear();
    }
    // SAFETY: the kernel takes no arguments.
    unsafe { entropy.launch_builder(&queue)?.launch(grid(1, 1))? };

    let bits = ENTROPY.read(&queue)?;
    println!("{}: {} bytes", path.display(), expected.iter().sum::<u64>());
    println!("entropy: {bits:.3} bits a byte");
    let agrees = HISTOGRAM.read(&queue)? == expected && (bits - entropy_of(&expected)).abs() < 1e-9;
    if !agrees {
        return Err("the result differs from the CPU's".into());
    }
    println!("the histogram and the entropy match the CPU's");

    println!("\nbefore teardown: {}", context.report()?);
    context.teardown()?;
    let report = context.report()?;
    println!("\nafter teardown: {report}");
    if !report.is_empty() {
        return Err("teardown left something behind".into());
    }
    println!("teardown freed everything");
    Ok(())
}

/// Loads the two modules on the GPU, or on the host back end if there is none.
fn load_modules() -> Result<(Context, Image, Image)> {
    match cuda::primary_context(0) {
        Ok(gpu) => {
            println!("running on the GPU: {}", gpu.name()?);
            let context = cuda::attach(&gpu)?;
            let counting = context.load(include_str!("histogram.ptx"))?;
            let summing = context.load(include_str!("entropy.ptx"))?;
            Ok((context, counting, summing))
        }
        Err(error) if error.kind() == ErrorKind::DriverMissing => {
            println!("running on the host back end ({error})");
            let context = host::attach(&host::NativeContext::new(1))?;
            let counting = context.load(histogram_on_host())?;
            let summing = context.load(entropy_on_host())?;
            Ok((context, counting, summing))
        }
        Err(error) => Err(error.into()),
    }
}

fn grid(blocks: u32, threads: u32) -> LaunchConfig {
    LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes: 0 }
}

fn count(bytes: &[u8], permutation: &[u8], bins: &mut [u64]) {
    for &byte in bytes {
        bins[usize::from(permutation[usize::from(byte)])] += 1;
    }
}

fn entropy_of(bins: &[u64]) -> f64 {
    let total = bins.iter().sum::<u64>() as f64;
    let counts = bins.iter().filter(|&&count| count > 0).map(|&count| count as f64);
    counts.fold(0.0, |bits, count| bits + count / total * (total / count).log2())
}

/// `histogram.cu` for the host back end.
fn histogram_on_host() -> host::Module {
    let module = host::Module::new().global("PERMUTATION", 256).global("HISTOGRAM", 8 * 256);
    module.kernel("histogram", |run| {
        let bytes = run.at::<u8>(run.arg(0)?, run.arg::<u32>(1)? as usize)?.to_vec();
        let (histogram, mut bins) = (run.global::<u64>("HISTOGRAM")?, [0; 256]);
        count(&bytes, &run.global("PERMUTATION")?.to_vec(), &mut bins);
        bins.into_iter().enumerate().for_each(|(bin, count)| histogram.add(bin, count));
        Ok(())
    })
}

/// `entropy.cu` for the host back end.
fn entropy_on_host() -> host::Module {
    let module = host::Module::new().global("HISTOGRAM", 8 * 256).global("ENTROPY", 8);
    module.kernel("entropy", |run| {
        run.global("ENTROPY")?.set(0, entropy_of(&run.global("HISTOGRAM")?.to_vec()));
        Ok(())
    })
}
