//! Device declarations that are generated from the host's.

use bytemuck::{Pod, Zeroable};
use device_global::{Declaration, ErrorKind, Registry, cuda, device_global, device_struct};

use crate::compiler::{run_nvcc, run_nvrtc};
use crate::{discover, sized};

device_struct! {
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Particle { position: [f32; 3], r#type: i8, flags: u8, weight: half::f16 }

    #[derive(Clone, Copy, Pod, Zeroable)]
    #[repr(align(16))]
    struct Cell { particles: [[Particle; 2]; 3], count: std::num::Wrapping<u32>, tint: [half::bf16; 2], energy: f64 }

    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Keyword { class: u32 }

    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Params { dt: f32, damping: f32 }
}

device_global! {
    #[global(constant, name("physics::PARAMS"))]
    static PARAMS: Params;
    #[global(image_scope)]
    static OWN: u32;
}

fn generate_cells() -> String {
    let registry = Registry::new();
    registry.declare_zeroed::<Cell>("CELLS", 5).unwrap();
    registry.declare("ROWS", &[[1_i16; 3]; 4][..]).unwrap();
    registry.register(Declaration::new("BYTES", 7)).unwrap();
    cuda::generate_header(&registry).unwrap()
}

#[test]
fn declares_nested_structs_arrays_and_slices() {
    let header = generate_cells();
    for line in [
        "#include <cuda_fp16.h>",
        "    signed char type;",
        "struct alignas(16) Cell {\n    ::Particle particles[3][2];\n    unsigned char count[4];",
        "(Cell, energy) == 104",
        "DEVICE_GLOBAL(::Cell[5], CELLS);",
        "DEVICE_GLOBAL(short[4][3], ROWS);",
        "DEVICE_GLOBAL(unsigned char[7], BYTES);",
    ] {
        assert!(header.contains(line), "{line}\n{header}");
    }
    assert!(header.find("Particle {") < header.find("Cell {"));
}

#[test]
fn refuses_names_that_are_not_identifiers() {
    for name in ["a b", "X); int y", "1st", "new", "a::", "é"] {
        let registry = Registry::new();
        registry.declare(name, &0_u32).unwrap();
        assert_eq!(
            cuda::generate_header(&registry).unwrap_err().kind(),
            ErrorKind::InvalidArgument,
            "{name}"
        );
    }
    let registry = Registry::new();
    registry.declare("VALUE", &Keyword { class: 0 }).unwrap();
    assert!(cuda::generate_header(&registry).unwrap_err().to_string().contains("\"class\" is not"));
}

#[test]
#[ignore = "needs nvcc and NVRTC"]
fn generated_declarations_compile_and_check_their_layout() {
    let source = generate_cells()
        + "__global__ void use() { CELLS[4].energy = float(CELLS[0].particles[2][1].weight) + ROWS[3][2]; }";
    let expected = sized(&[("BYTES", 7), ("CELLS", 560), ("ROWS", 24)]);
    assert_eq!(discover(&run_nvcc(&[&source], "-ptx").unwrap()), expected);

    let source = "#include <globals.cuh>\n__global__ void use(float* out) { *out = physics::PARAMS.damping; }";
    assert!(
        discover(&run_nvrtc(source, &[]).unwrap()).contains(&("physics::PARAMS".into(), Some(8)))
    );
    let swapped = cuda::generate_header(Registry::global())
        .unwrap()
        .replace("float dt;\n    float damping;", "float damping, dt;");
    assert!(run_nvrtc(&swapped, &[]).unwrap_err().contains("Params differs from the host's"));

    let invalid = Registry::global().declare("no name", &0_u8).unwrap();
    let (with_include, without) = (cuda::compile(source, &[]), cuda::compile("", &[]));
    Registry::global().unregister(&invalid).unwrap();
    assert!(
        with_include.unwrap_err().to_string().contains("not a C++ identifier") && without.is_ok()
    );
}
