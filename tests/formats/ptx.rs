//! PTX as people and their tools write and save it.

use device_global::ErrorKind::{MalformedImage, Unsupported};
use device_global::Manifest;
use proptest::prelude::*;

use crate::{Globals, assert_refused, discover, sized};

const PREAMBLE: &str = ".version 8.0\n.target sm_52\n.address_size 64\n";
const VERSION: usize = 0xD602 << 48;
const SAMPLE: &str = include_str!("../../examples/graph/step.ptx");

fn in_sample() -> Globals {
    sized(&[("TEMPERATURES", 4096), ("AMBIENT", 4), ("RATE", 4), ("STEPS", 4)])
}

/// A slot as nvcc writes it.
fn slot(name: &str, size: usize) -> String {
    format!(
        ".const .align 8 .u64 {name}_dg_slot[2] = {{-2401263026318606336, {}}};\n",
        VERSION + size
    )
}

#[track_caller]
fn assert_declares(text: &str, expected: Globals) {
    assert_eq!(discover(&format!("{PREAMBLE}{text}")), expected, "{text}");
}

#[test]
fn the_way_a_file_was_saved_does_not_matter() {
    for text in [
        SAMPLE.into(),
        SAMPLE.replace('\n', "\r\n"),
        SAMPLE.replace('\n', " \t\n\n"),
        SAMPLE.replace(' ', "\t"),
        SAMPLE.replace(", ", ",\n    "),
        SAMPLE.replace(", ", ",").replace(" = ", "="),
        SAMPLE.trim_end().into(),
        format!("\u{feff}{SAMPLE}"),
        format!("{SAMPLE}\0"),
        format!("{SAMPLE}\0\0\0\0\0\0\0"),
        format!("{SAMPLE}\0\n"),
        format!("// © Größe = 大\n{SAMPLE}// no final newline"),
    ] {
        assert_eq!(discover(&text), in_sample(), "{text}");
    }
    assert_eq!(discover(&[b"// Latin-1: \xa9\n", SAMPLE.as_bytes()].concat()), in_sample());
}

#[test]
fn a_comment_may_stand_between_any_two_tokens() {
    let tokens = ".version 8.0 .target sm_52 .visible .const .align 8 .u64 A_dg_slot [ 2 ] = \
        { 0 , 0xD60200000000000C } ; .entry k ( .param .u64 .ptr .global p ) { { ret ; } } \
        .const .u64 B ; .const .u64 B_dg_descriptor = - 3025855999639551966 ;";
    let tokens: Vec<_> = tokens.split(' ').collect();
    let decoy = slot("DECOY", 4);
    for comment in [
        "/**/".into(),
        "/*/ ; = } \" // */".into(),
        "// ; = { \" /*\n".into(),
        format!("/*\n{decoy}*/"),
        format!("// {decoy}"),
    ] {
        for at in 0..=tokens.len() {
            let text = [tokens[..at].join(" "), tokens[at..].join(" ")].join(&comment);
            assert_eq!(discover(&text), sized(&[("A", 12), ("B", 34)]), "{text}");
        }
    }
}

#[test]
fn strings_hide_nothing_and_declare_nothing() {
    let decoy = slot("DECOY", 4);
    for path in ["/a//b/*c.cu", "*/", "C:\\dir\\", "x = {1};", decoy.trim()] {
        let text = format!(".file 1 \"{path}\" .entry k() {{ .pragma \"{path}\", \"}}\"; }}");
        assert_declares(&(text + &slot("X", 4)), sized(&[("X", 4)]));
    }
}

#[test]
fn slots_may_be_written_by_hand() {
    for text in [
        ".const .align 8 .u64 X_dg_slot[2] = {0, 0xD602000000000108};",
        ".const .align 8 .u64 X_dg_slot[2] = {0b0, 01530020000000000000410};",
        ".weak .const.s64 X_dg_slot[2]={0,0XD602000000000108U};",
        ".const .v2 .u64 X_dg_slot = {0, 0xD602000000000108};",
        ".const .align 8 .u32 X_dg_slot[4] = {0, 0, 264, 0xD6020000};",
        ".const .align 8 .b8 X_dg_descriptor[8] = {010, 1, 0, 0, 0, 0, 2, 214};",
        ".const .u64 a[2] = {1, 2}, b, c = 3, X_dg_slot[2] = {0, 0xD602000000000108}, d[2];",
    ] {
        assert_declares(text, sized(&[("X", 264)]));
    }
}

#[test]
fn images_from_other_versions_of_the_header_must_be_recompiled() {
    for text in [
        ".global .align 8 .b8 X[16] = {68, 69, 71, 76, 79, 66, 65, 76, 4};".into(),
        ".weak .global .align 8 .u64 X[2] = {0x4c41424f4c474544, 264};".into(),
        slot("X", 4 + (1 << 48)),
        slot("X", 4).replace(".const", ".global"),
        slot("X", 4).replace("[2]", "[3]"),
        slot("X", 4).replace('}', " * 1}"),
    ] {
        assert_refused(&format!("{PREAMBLE}{text}"), Unsupported, "\"X\": the image was built");
    }
}

#[test]
fn other_variables_are_not_slots() {
    for text in [
        slot("X", 4).replace("_dg_slot", ""),
        ".global .align 8 .b8 X[16];".into(),
        ".global .align 8 .u64 X = 0x4c41424f4c474544;".into(),
        ".global .align 8 .u64 X[2] = {generic(Y), 4};".into(),
        ".extern .shared .align 16 .b8 X[]; .extern .const .b64 Y; .global .texref Z;".into(),
    ] {
        assert_declares(&text, Vec::new());
    }
}

#[test]
fn names_are_those_in_the_source() {
    for (symbol, name) in [
        ("_ZN7physics12MASS_dg_slotE", "physics::MASS"),
        ("_ZN1a3_b29X_dg_slotE", "a::_b2::X"),
        ("_ZN11_INTERNAL_x7physics12MASS_dg_slotE", "physics::MASS"),
        ("__nv_static_7__4_a_cu_GAIN_dg_slot", "GAIN"),
        ("_Zero_dg_slot", "_Zero"),
        ("__nv_static_99_short_dg_slot", "__nv_static_99_short"),
    ] {
        assert_declares(&slot("X", 8).replace("X_dg_slot", symbol), sized(&[(name, 8)]));
    }
}

#[test]
fn text_in_another_encoding_is_refused_by_name() {
    for text in [SAMPLE.into(), format!("\u{feff}{SAMPLE}")] {
        for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
            let utf16: Vec<u8> = text.encode_utf16().flat_map(to_bytes).collect();
            assert_refused(&utf16, MalformedImage, "ASCII or UTF-8");
        }
    }
}

#[test]
fn other_files_are_refused() {
    for text in ["", "\0", "kernel.ptx", include_str!("every_kind.cu")] {
        assert_refused(text, MalformedImage, "does not begin with .version");
    }
    if cfg!(target_os = "linux") {
        let program = std::fs::read(std::env::current_exe().unwrap()).unwrap();
        assert_refused(&program, MalformedImage, "for the host");
    }
}

#[test]
fn text_that_ends_inside_something_is_refused() {
    let slot = slot("X", 4096);
    let whole = format!("{PREAMBLE}{slot}{slot}");
    for cut in 1..=slot.trim().len() - slot.find('=').unwrap() - 1 {
        assert_refused(&whole[..whole.trim().len() - cut], MalformedImage, "truncated");
    }
    for opening in ["/* ", ".file 1 \"a", ".global .u64 X[2] = { /* ", ".entry k() { "] {
        assert_refused(&format!("{PREAMBLE}{opening}{slot}"), MalformedImage, "truncated");
    }
}

#[test]
fn text_that_is_cut_anywhere_gives_no_wrong_global() {
    for len in 0..SAMPLE.len() {
        match Manifest::discover(&SAMPLE[..len]) {
            Ok(_) => assert!(discover(&SAMPLE[..len]).iter().all(|it| in_sample().contains(it))),
            Err(error) => assert_eq!(error.kind(), MalformedImage),
        }
    }
}

proptest! {
    #[test]
    fn any_name_and_size_is_read_back(name in "[A-Za-z][A-Za-z0-9_$]{0,40}", bits: usize, shift in 23..64, element in 0..128_usize) {
        let size = bits >> shift;
        assert_declares(&slot(&name, size | element << 41), sized(&[(&name, size)]));
    }
}
