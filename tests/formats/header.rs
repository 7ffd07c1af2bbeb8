//! What the compilers make of `device_global.cuh`. These need the toolkit, and no GPU.

use std::os::unix::fs::PermissionsExt;

use device_global::cudarc::nvrtc;
use device_global::{ErrorKind, cuda};

use crate::compiler::{Mode, run_nvcc, run_nvrtc, run_tool};
use crate::{assert_refused, discover, sized};

const EXPRESSIONS: &str = include_str!("expressions.cu");
const INCLUDE: &str = "#include <device_global.cuh>\n";

/// Returns the name and the text of each function, in PTX or in disassembled machine code.
fn split_functions(code: &str) -> Vec<(&str, &str)> {
    fn get_name(header: &str) -> &str {
        let header = header.trim_start();
        let header = header
            .strip_prefix('(')
            .and_then(|rest| rest.split_once(')'))
            .map_or(header, |split| split.1);
        header.split(['(', ':']).next().unwrap().trim()
    }
    if !code.contains("\n.version") {
        return code.split("\n.text.").skip(1).map(|text| (get_name(text), text)).collect();
    }
    let definitions = code.split("\n}\n").filter_map(|text| text.split_once("\n{\n"));
    let functions = definitions.filter_map(|(header, body)| {
        let start =
            header.rfind(".entry").map(|at| at + 6).max(header.rfind(".func").map(|at| at + 5));
        Some((get_name(&header[start?..]), body))
    });
    functions.collect()
}

/// The header silences diagnostics, so the generated code is the only evidence that it works.
#[test]
#[ignore = "needs nvcc, NVRTC and nvdisasm"]
fn every_expression_reads_a_slot_in_every_mode() {
    let case_count = EXPRESSIONS.matches("\nCASE(").count();
    for mode in Mode::ALL {
        mode.compile(&format!("#define PLAIN\n{EXPRESSIONS}"), 90).unwrap();
        let image = mode.compile(EXPRESSIONS, 90).unwrap();
        let globals = discover(&image);
        assert_eq!(globals.len(), EXPRESSIONS.matches("VARIABLE(").count() - 1, "{mode:?}");
        let (code, slots) = match mode {
            Mode::LinkTimeOptimised => {
                let code = run_tool("nvdisasm", "-c", &[("image".into(), &image)]).unwrap();
                (code, vec!["c[0x3]".to_owned()])
            }
            Mode::Nvrtc | Mode::NvrtcSeparate => {
                let slots =
                    globals.iter().flat_map(|(name, _)| [format!("[{name}]"), format!(" {name};")]);
                (image, slots.chain(["_ZN7physics5COUNTE".into()]).collect())
            }
            _ => (image, vec!["_dg_slot".into()]),
        };
        let code = String::from_utf8(code).unwrap();
        let functions = split_functions(&code);
        let kernels = functions.iter().filter(|(name, _)| name.starts_with("case_"));
        assert_eq!(kernels.clone().count(), case_count, "{mode:?}");
        for &(kernel, body) in kernels {
            let mut reachable = body.to_owned();
            let mut others = functions.clone();
            while let Some(index) = others.iter().position(|(name, _)| reachable.contains(name)) {
                reachable += others.swap_remove(index).1;
            }
            assert!(slots.iter().any(|slot| reachable.contains(slot)), "{mode:?} {kernel}\n{body}");
            for folded in ["_dg_initial", "0xdead0000", "-2401263026318"] {
                assert!(!reachable.contains(folded), "{mode:?} {kernel}\n{body}");
            }
        }
    }
}

#[test]
#[ignore = "needs nvcc and nvdisasm"]
fn link_time_optimisation_keeps_the_slots_of_kernels_that_the_host_launches() {
    let source = format!(
        "{INCLUDE} DEVICE_GLOBAL(float, GAIN, 2.5f);
        __global__ void read(float* out) {{ *out = GAIN; }}
        void launch() {{ read<<<1, 1>>>(nullptr); }}"
    );
    let image = Mode::LinkTimeOptimised.compile(&source, 90).unwrap();
    assert_eq!(discover(&image), sized(&[("GAIN", 4)]));
    assert!(image.windows(15).any(|window| window == b"GAIN_dg_initial"));
    let code = run_tool("nvdisasm", "-c", &[("image".into(), &image)]).unwrap();
    assert!(String::from_utf8(code).unwrap().contains("c[0x3]"));
}

#[test]
#[ignore = "needs nvcc"]
fn linked_program_runs_without_a_gpu() {
    let declarations = format!(
        "{INCLUDE} DEVICE_GLOBAL(float, GAIN, 2.5f); DEVICE_GLOBAL(const int, UNUSED);
        namespace physics {{ DEVICE_GLOBAL(unsigned[256], BINS); }}
        __host__ __device__ inline int get_size() {{ return sizeof(physics::BINS); }}\n"
    );
    let main = format!(
        "{declarations} #include <cstdio>
        __global__ void first() {{ GAIN += 1; }}
        int main() {{ std::printf(\"BINS has %d bytes\\n\", get_size()); }}"
    );
    let second = format!("{declarations} __global__ void second() {{ physics::BINS[1] = GAIN; }}");
    for (index, options) in ["", "-G", "-rdc=true", "-dlto"].into_iter().enumerate() {
        let options = format!("-arch=sm_90 -Xcompiler -Wall,-Wextra {options}");
        let program = run_nvcc(&[&main, &second], &options).unwrap();
        assert_refused(&program, ErrorKind::MalformedImage, "for the host");
        let path = format!("{}/linked-{}-{index}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
        // Another test's child process could inherit a file that this process has open for writing.
        run_tool("cp", &path, &[("program".into(), &program)]).unwrap();
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
        assert_eq!(run_tool(&path, "", &[]).unwrap(), b"BINS has 1024 bytes\n", "{options}");
        std::fs::remove_file(path).unwrap();
    }
}

#[test]
#[ignore = "needs nvcc and NVRTC"]
fn misuse_does_not_compile() {
    let global = "DEVICE_GLOBAL(int, X);";
    let cases = [
        ("struct alignas(8192) T {}; DEVICE_GLOBAL(T, X);", "at most 4096", ("8192", "4096")),
        (
            "DEVICE_GLOBAL(const int, X); __global__ void k() { X = 1; }",
            "modifiable",
            ("const", ""),
        ),
        (&*format!("static {global}"), "linkage specification", ("static", "")),
        (
            &format!("template <class T> {global}"),
            "linkage specification",
            ("template <class T>", ""),
        ),
        (&format!("{global} __device__ int* p = &X;"), "dynamic initialization", ("&X", "0")),
    ];
    for mode in [Mode::WholeProgram, Mode::Nvrtc] {
        let mut corrected = INCLUDE.to_owned();
        for (index, (source, diagnostic, (from, to))) in cases.iter().enumerate() {
            let error = mode.compile(&format!("{INCLUDE}{source}"), 90).unwrap_err();
            assert!(error.contains(diagnostic), "{mode:?}: {error}");
            corrected += &format!("namespace n{index} {{ {} }}", source.replace(from, to));
        }
        assert_eq!(discover(&mode.compile(&corrected, 90).unwrap()).len(), cases.len());
    }
    assert!(run_nvcc(&[INCLUDE], "-ptx -std=c++14").unwrap_err().contains("needs -std=c++17"));
    let header = [("other.cpp".into(), INCLUDE.as_bytes())];
    assert!(
        run_tool("c++", "-I. -fsyntax-only", &header).unwrap_err().contains("needs nvcc or NVRTC")
    );
}

#[test]
#[ignore = "needs nvcc and NVRTC"]
fn refuses_unnamed_namespaces_and_addresses_in_initialisers() {
    for (source, cause) in [
        ("namespace { DEVICE_GLOBAL(int, X); } __global__ void k() { X = 1; }", "unnamed"),
        (
            "__device__ int y; struct P { int n, *p; }; DEVICE_GLOBAL(P, X, {1, &y});",
            "device address",
        ),
        ("__device__ void f() {} using F = void (*)(); DEVICE_GLOBAL(F, X, f);", "device address"),
        ("DEVICE_GLOBAL(const char*, X, \"text\");", "device address"),
    ] {
        let source = format!("{INCLUDE}{source}");
        for image in [run_nvcc(&[&source], "-cubin -arch=sm_90"), run_nvrtc(&source, &[])] {
            match image {
                Ok(image) => assert_refused(&image, ErrorKind::Unsupported, cause),
                Err(error) => assert!(cause == "unnamed" && error.contains(cause), "{error}"),
            }
        }
    }
}

#[test]
#[ignore = "needs nvcc and NVRTC"]
fn a_module_holds_4096_globals_or_2730_with_separate_compilation() {
    let declare = |count| {
        let globals = (0..count).map(|index| format!("DEVICE_GLOBAL(int, G{index});\n"));
        INCLUDE.to_owned() + &globals.collect::<String>()
    };
    for (count, options) in [(4096, "-cubin"), (2730, "-cubin -rdc=true -dlink")] {
        assert_eq!(discover(&run_nvcc(&[&declare(count)], options).unwrap()).len(), count);
        assert!(run_nvcc(&[&declare(count + 1)], options).unwrap_err().contains("constant data"));
    }
}

#[test]
#[ignore = "needs nvcc and NVRTC"]
fn nvrtc_files_link_with_or_without_a_file_that_defines_the_slots() {
    let declaration = "DEVICE_GLOBAL(int, X, 3); DEVICE_GLOBAL(char, UNUSED);";
    let kernel = |name| format!("{declaration} __global__ void {name}() {{ X += 1; }}");
    let with_cudarc = |source: &str, define: &str| {
        let options = vec!["-rdc=true".into(), format!("-D{define}")];
        let options =
            nvrtc::CompileOptions { options, arch: Some("compute_75"), ..Default::default() };
        nvrtc::compile_ptx_with_opts([cuda::HEADER, source].concat(), options).unwrap().to_src()
    };
    let with_library =
        |name| cuda::compile(&(INCLUDE.to_owned() + &kernel(name)), &["-rdc=true"]).unwrap();
    let link = |files: &[&str]| run_nvcc(files, "-arch=sm_90 -rdc=true -dlink -cubin");

    let (first, slots) = (
        with_cudarc(&kernel("first"), "A"),
        with_cudarc(declaration, "DEVICE_GLOBAL_DEFINE_SLOTS"),
    );
    assert!(link(&[&first]).unwrap_err().contains("Undefined reference to 'X'"));
    for linked in
        [link(&[&first, &slots]), link(&[&with_library("first"), &with_library("second")])]
    {
        assert_eq!(discover(&linked.unwrap()), sized(&[("X", 4), ("UNUSED", 1)]));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn compile_errors_have_the_lines_of_the_source() {
    let source = "\u{feff}#include <device_global.cuh>\r\nDEVICE_GLOBAL(int, X);\r\nmistake\r\n";
    let error = cuda::compile(source, &[]).unwrap_err();
    assert!(
        error.kind() == ErrorKind::MalformedImage && error.to_string().contains("source.cu(3)"),
        "{error}"
    );
    let prepended = nvrtc::compile_ptx([cuda::HEADER, "\nmistake"].concat()).unwrap_err();
    assert!(prepended.to_string().contains("(2): error"), "{prepended}");
    assert_eq!(
        cuda::compile("", &["--no-such-option"]).unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );
    assert_eq!(cuda::compile("a\0b", &[]).unwrap_err().kind(), ErrorKind::InvalidArgument);

    let step = cuda::compile(include_str!("../../examples/hot_reload/step.cu"), &["-DRULE=30"]);
    assert_eq!(discover(&step.unwrap()), sized(&[("CELLS", 1024), ("GENERATION", 4)]));
}
