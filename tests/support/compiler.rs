//! Runs nvcc and NVRTC on source text, with the header that the crate embeds.
//!
//! If `DEVICE_GLOBAL_IMAGES` names a directory, images are cached there. That lets a machine run
//! images from a toolkit that it does not have.

#![allow(dead_code, reason = "each test and benchmark uses a part")]

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use device_global::cuda;

/// An image, or the compiler's diagnostics.
pub type CompileResult = Result<Vec<u8>, String>;

/// The compiler modes that the header supports.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    WholeProgram,
    Debug,
    Separate,
    LinkTimeOptimised,
    Nvrtc,
    NvrtcSeparate,
}

impl Mode {
    pub const ALL: [Self; 6] = [
        Self::WholeProgram,
        Self::Debug,
        Self::Separate,
        Self::LinkTimeOptimised,
        Self::Nvrtc,
        Self::NvrtcSeparate,
    ];

    /// Returns PTX, or a cubin for link-time optimisation.
    pub fn compile(self, source: &str, architecture: u32) -> CompileResult {
        let options = match self {
            Self::WholeProgram => "-ptx",
            Self::Debug => "-ptx -G",
            Self::Separate => "-ptx -rdc=true",
            Self::LinkTimeOptimised => "-dlto -dlink -cubin",
            Self::Nvrtc => return run_nvrtc(source, &[]),
            Self::NvrtcSeparate => return run_nvrtc(source, &["-rdc=true"]),
        };
        run_nvcc(&[source], &format!("{options} -arch=sm_{architecture}"))
    }
}

fn with_cache(key: impl Hash, compile: impl FnOnce() -> CompileResult) -> CompileResult {
    let Some(directory) = std::env::var_os("DEVICE_GLOBAL_IMAGES") else { return compile() };
    let mut hasher = DefaultHasher::new();
    (key, cuda::HEADER).hash(&mut hasher);
    let path = Path::new(&directory).join(format!("{:016x}", hasher.finish()));
    std::fs::read(&path)
        .or_else(|_| compile().inspect(|image| std::fs::write(&path, image).unwrap()))
}

pub fn run_nvrtc(source: &str, options: &[&str]) -> CompileResult {
    with_cache((source, options), || {
        cuda::compile(source, options).map(String::into_bytes).map_err(|error| error.to_string())
    })
}

/// A source is PTX if it has a `.version`, and else CUDA C++. A warning is a failure.
pub fn run_nvcc(sources: &[&str], options: &str) -> CompileResult {
    with_cache((sources, options), || {
        let files = sources.iter().enumerate().map(|(index, source)| {
            let extension = if source.contains("\n.version") { "ptx" } else { "cu" };
            (format!("source{index}.{extension}"), source.as_bytes())
        });
        let options = format!("-I. -Wno-deprecated-gpu-targets -o output {options}");
        run_tool("nvcc", &options, &files.collect::<Vec<_>>())
    })
}

/// Runs `tool` on `files` in a new directory. Returns its file `output`, or else what it printed.
pub fn run_tool(tool: &str, options: &str, files: &[(String, &[u8])]) -> CompileResult {
    static RUN_COUNT: AtomicUsize = AtomicUsize::new(0);
    let (process, run) = (std::process::id(), RUN_COUNT.fetch_add(1, Ordering::Relaxed));
    let directory = std::env::temp_dir().join(format!("device-global-{process}-{run}"));
    std::fs::create_dir(&directory).unwrap();
    std::fs::write(directory.join("device_global.cuh"), cuda::HEADER).unwrap();
    files.iter().for_each(|(name, bytes)| std::fs::write(directory.join(name), bytes).unwrap());
    let result = Command::new(tool)
        .current_dir(&directory)
        .args(files.iter().map(|(name, _)| name))
        .args(options.split_whitespace())
        .output();
    let output = std::fs::read(directory.join("output"));
    std::fs::remove_dir_all(directory).unwrap();
    let result = result.map_err(|error| format!("cannot run {tool}: {error}"))?;
    if !result.status.success() || (tool == "nvcc" && !result.stderr.is_empty()) {
        let diagnostics = String::from_utf8_lossy(&result.stderr);
        return Err(format!("{tool} {options}: {}\n{diagnostics}", result.status));
    }
    Ok(output.unwrap_or(result.stdout))
}

/// Runs `work` on each item, on a thread each, since a compiler uses one core.
pub fn map_in_parallel<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
