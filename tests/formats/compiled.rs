//! Images from nvcc and NVRTC, in every container. These need the toolkit, and no GPU.

use device_global::{ErrorKind, Manifest};

use crate::compiler::{Mode, run_nvcc, run_nvrtc, run_tool};
use crate::{Globals, assert_refused, discover, sized};

const EVERY_KIND: &str = include_str!("every_kind.cu");
const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";

fn list_every_kind(more: &[(&str, usize)]) -> Globals {
    let every_kind = [
        ("GAIN", 4),
        ("BINS", 1024),
        ("GRID", 30),
        ("BODY", 64),
        ("SCALE", 8),
        ("STOP", 4),
        ("COUNT", 8),
        ("VAST", 5 << 30),
        ("UNUSED", 4),
        ("physics::fluids::DENSITY", 8),
        ("physics::fluids::TAPS", 12),
        ("physics::fluids::UNUSED_TAP", 8),
    ];
    sized(&[&every_kind, more].concat())
}

fn compile_every_kind(options: &str) -> Vec<u8> {
    let image = run_nvcc(&[EVERY_KIND], options).unwrap();
    assert_eq!(discover(&image), list_every_kind(&[]), "{options}");
    image
}

fn contains(image: &[u8], part: &[u8]) -> bool {
    image.windows(part.len()).any(|window| window == part)
}

fn assert_every_truncation_is_refused(image: &[u8]) {
    for len in 0..image.len() {
        let kind = Manifest::discover(&image[..len]).err().map(|error| error.kind());
        assert_eq!(kind, Some(ErrorKind::MalformedImage), "{len} of {} bytes", image.len());
    }
}

/// Whether nvcc has the options of CUDA 12.8.
fn has_compress_mode() -> bool {
    contains(&run_tool("nvcc", "--help", &[]).unwrap(), b"--compress-mode")
}

#[test]
#[ignore = "needs nvcc and NVRTC"]
fn finds_globals_in_every_mode() {
    for mode in Mode::ALL {
        assert_eq!(
            discover(&mode.compile(EVERY_KIND, 90).unwrap()),
            list_every_kind(&[]),
            "{mode:?}"
        );
    }
    assert!(contains(&compile_every_kind("-ptx -std=c++20 -lineinfo --source-in-ptx"), b".file"));
    for option in ["-lineinfo", "-G", "-default-device", "-std=c++20"] {
        assert_eq!(
            discover(&run_nvrtc(EVERY_KIND, &[option]).unwrap()),
            list_every_kind(&[]),
            "{option}"
        );
    }
}

#[test]
#[ignore = "needs nvcc"]
fn finds_globals_in_cubins() {
    let newest = if has_compress_mode() { "-arch=sm_120" } else { "-arch=sm_52" };
    for options in ["-arch=sm_75", "-arch=sm_90 -G", "-arch=sm_90 -rdc=true", newest] {
        assert_every_truncation_is_refused(&compile_every_kind(&format!("-cubin {options}")));
    }
}

#[test]
#[ignore = "needs nvcc"]
fn refuses_cubins_with_damaged_section_headers() {
    const SH_TYPE: usize = 4;
    const SH_LINK: usize = 40;
    const SH_INFO: usize = 44;
    let image = compile_every_kind("-cubin -arch=sm_90");
    let read = |offset: usize| u32::from_le_bytes(image[offset..][..4].try_into().unwrap());
    let mut damaged_count = 0;
    for header in (0..read(60) as u16 as usize).map(|index| read(40) as usize + 64 * index) {
        let (kind, flags) = (read(header + SH_TYPE), read(header + 8));
        let has_info = [2, 4, 9, 0x7000_0000].contains(&kind) || flags & 2 != 0;
        let edits = [(SH_LINK, true), (SH_INFO, has_info), (SH_TYPE, kind == 3)];
        for (field, _) in edits.into_iter().filter(|&(_, applies)| applies) {
            let mut damaged = image.clone();
            damaged[header + field + 1] ^= 0x40;
            assert_refused(&damaged, ErrorKind::MalformedImage, "damaged");
            damaged_count += 1;
        }
    }
    assert!(damaged_count > 20);
}

#[test]
#[ignore = "needs nvcc"]
fn finds_globals_in_fatbins_with_each_compression() {
    let compile = |options: &str| {
        let image = compile_every_kind(&format!("-fatbin -arch=sm_90 {options}"));
        assert_every_truncation_is_refused(&image);
        image
    };
    let (plain, compress_all) = (compile("--no-compress"), "-Xfatbin -compress-all");
    assert!(contains(&plain, b".const .align 8 .u64 GAIN_dg_slot[2]"));
    let mode = if has_compress_mode() { "--compress-mode=speed" } else { "" };
    let lz4 = compile(&format!("{compress_all} {mode}"));
    assert!(lz4.len() < plain.len() * 2 / 3 && !contains(&lz4, ZSTD_MAGIC));
    if has_compress_mode() {
        assert!(contains(&compile(&format!("{compress_all} --compress-mode=size")), ZSTD_MAGIC));
    }
}

#[test]
#[ignore = "needs nvcc"]
fn leaves_globals_that_differ_by_architecture_to_the_loaded_module() {
    let both =
        "-fatbin -gencode arch=compute_75,code=sm_75 -gencode arch=compute_90,code=compute_90";
    compile_every_kind(both);
    let expected = ["NEWER_ONLY", "SAME", "VARYING"].map(|name| (name.to_owned(), None));
    assert_eq!(discover(&run_nvcc(&[include_str!("by_architecture.cu")], both).unwrap()), expected);
}

#[test]
#[ignore = "needs nvcc"]
fn linked_files_share_a_slot_only_if_their_declarations_agree() {
    let second = include_str!("second_file.cu");
    let link = |second: &str, options| {
        run_nvcc(&[EVERY_KIND, second], &format!("-arch=sm_90 -dlink {options}")).unwrap()
    };
    assert_eq!(discover(&link(second, "-rdc=true -fatbin")), list_every_kind(&[("SECOND", 12)]));
    for (from, to, options) in [
        ("float, GAIN, 2.5f", "double, GAIN", "-rdc=true -cubin"),
        ("float, GAIN, 2.5f", "int, GAIN, 2", "-rdc=true -cubin"),
        ("2.5f", "3.5f", "-dlto -cubin"),
    ] {
        let linked = link(&second.replace(from, to), options);
        assert_refused(&linked, ErrorKind::Mismatch, "\"GAIN\": the linked files declare it");
    }
}

#[test]
#[ignore = "needs nvcc"]
fn asks_for_a_manifest_for_link_time_optimisation_code() {
    let options = "-fatbin -rdc=true -gencode arch=compute_90,code=lto_90";
    assert_refused(
        &run_nvcc(&[EVERY_KIND], options).unwrap(),
        ErrorKind::Unsupported,
        "Manifest::names",
    );
}
