//! Generates the device declarations of a registry's globals.

use std::collections::HashMap;
use std::fmt::Write;

use crate::error::{Result, error};
use crate::limits;
use crate::registry::layout::StructLayout;
use crate::registry::{GlobalRecord, Registry};

const KEYWORDS: &str = "alignas alignof and and_eq asm auto bitand bitor bool break case catch char \
    char8_t char16_t char32_t class compl concept const consteval constexpr constinit const_cast \
    continue co_await co_return co_yield decltype default delete do double dynamic_cast else enum \
    explicit export extern false float for friend goto if inline int long mutable namespace new \
    noexcept not not_eq nullptr operator or or_eq private protected public register \
    reinterpret_cast requires return short signed sizeof static static_assert static_cast struct \
    switch template this thread_local throw true try typedef typeid typename union unsigned using \
    virtual void volatile wchar_t while xor xor_eq";

/// Returns CUDA C++ that declares every global which the host has declared in `registry`, with their
/// [structs](crate::device_struct) and a `static_assert` for each size and offset.
///
/// `compile` supplies the default registry's as `<globals.cuh>`; a build script can write it to a
/// file for nvcc. A type that is not a number, a `half` type, such a struct or an array of those is
/// declared as bytes. A name that is not a C++ identifier is an error.
///
/// ```
/// let registry = device_global::Registry::new();
/// registry.declare("physics::GRID", &[[0_f32; 3]; 2])?;
/// let header = device_global::cuda::generate_header(&registry)?;
/// assert!(header.contains("namespace physics { DEVICE_GLOBAL(float[2][3], GRID); }"));
/// # Ok::<(), device_global::Error>(())
/// ```
pub fn generate_header(registry: &Registry) -> Result<String> {
    crate::sync::fork::check()?;
    let (mut generator, mut records) =
        (Generator::default(), registry.declarations().list_declared());
    records.sort_unstable_by(|left, right| left.name.cmp(&right.name));
    let declare = |record: &GlobalRecord, generator: &mut Generator| {
        record.name.split("::").try_for_each(check_identifier)?;
        let (element, bounds) =
            generator.translate(registry.declarations().get_type_name(record)?, record.size)?;
        let kind = if record.is_constant { "CONSTANT" } else { "GLOBAL" };
        Ok(match record.name.rsplit_once("::") {
            Some((path, name)) => {
                format!("namespace {path} {{ DEVICE_{kind}({element}{bounds}, {name}); }}\n")
            }
            None => format!("DEVICE_{kind}({element}{bounds}, {});\n", record.name),
        })
    };
    let declarations = records
        .iter()
        .map(|record| declare(record, &mut generator).map_err(|error| record.annotate(error)))
        .collect::<Result<String>>()?;
    let Generator { includes, structs, .. } = generator;
    Ok(format!(
        "// Generated from the host's declarations.\n#ifndef DEVICE_GLOBAL_DECLARATIONS\n\
         #define DEVICE_GLOBAL_DECLARATIONS\n#include <device_global.cuh>\n\
         {includes}{structs}\n{declarations}#endif\n#line 1\n"
    ))
}

fn check_identifier(name: &str) -> Result<()> {
    if limits::check_identifier(name).is_err() || KEYWORDS.split(' ').any(|keyword| keyword == name)
    {
        return Err(error!(InvalidArgument, "{name:?} is not a C++ identifier"));
    }
    Ok(())
}

#[derive(Default)]
struct Generator {
    includes: String,
    structs: String,
    /// The Rust type of each struct so far, by its name in C++.
    struct_types: HashMap<&'static str, &'static str>,
}

impl Generator {
    /// Returns the element type and the array bounds for the Rust type `name`, which has `size` bytes.
    fn translate(&mut self, mut name: &str, size: usize) -> Result<(String, String)> {
        if size == 0 {
            return Err(error!(InvalidArgument, "C++ has no type of 0 bytes"));
        }
        let (mut bounds, mut inner_count, mut is_slice) = (String::new(), 1, false);
        while let Some(inner) = name.strip_circumfix('[', ']') {
            let split = inner.rsplit_once("; ");
            match split.and_then(|(element, count)| Some((element, count.parse::<usize>().ok()?))) {
                Some((element, count)) => {
                    let _infallible = write!(bounds, "[{count}]");
                    (name, inner_count) = (element, inner_count * count);
                }
                None => (name, is_slice) = (inner, true),
            }
        }
        Ok(match self.translate_element(name)? {
            Some((element, width)) if is_slice => {
                (element, format!("[{}]{bounds}", size / (width * inner_count)))
            }
            Some((element, _)) => (element, bounds),
            None => ("unsigned char".into(), format!("[{size}]")),
        })
    }

    /// Returns the C++ type and its size, if there is one.
    fn translate_element(&mut self, name: &str) -> Result<Option<(String, usize)>> {
        let mut include = |file: &str| {
            if !self.includes.contains(file) {
                self.includes += &format!("#include <{file}>\n");
            }
        };
        let (element, size) = match name {
            "u8" => ("unsigned char", 1),
            "i8" => ("signed char", 1),
            "u16" => ("unsigned short", 2),
            "i16" => ("short", 2),
            "u32" => ("unsigned", 4),
            "i32" => ("int", 4),
            "u64" | "usize" => ("unsigned long long", 8),
            "i64" | "isize" => ("long long", 8),
            "f32" => ("float", 4),
            "f64" => ("double", 8),
            "half::binary16::f16" => {
                include("cuda_fp16.h");
                ("__half", 2)
            }
            "half::bfloat::bf16" => {
                include("cuda_bf16.h");
                ("__nv_bfloat16", 2)
            }
            _ => {
                let define = |layout: &'static StructLayout| {
                    self.define_struct(layout).map(|()| (format!("::{}", layout.name), layout.size))
                };
                return StructLayout::find(name)?.map(define).transpose();
            }
        };
        Ok(Some((element.into(), size)))
    }

    fn define_struct(&mut self, layout: &'static StructLayout) -> Result<()> {
        let (&StructLayout { name, size, alignment, .. }, type_name) =
            (layout, (layout.get_type_name)());
        match self.struct_types.insert(name, type_name) {
            Some(other) if other == type_name => return Ok(()),
            Some(other) => {
                return Err(error!(Duplicate, "{other} and {type_name} have one name in C++"));
            }
            None => check_identifier(name)?,
        }
        let assert = |condition: String| {
            format!("static_assert({condition}, \"{name} differs from the host's\");\n")
        };
        let (mut fields, mut asserts) =
            (String::new(), assert(format!("sizeof({name}) == {size}")));
        for field in layout.fields.iter().filter(|field| field.size > 0) {
            let field_name = field.name.trim_start_matches("r#");
            check_identifier(field_name)?;
            let (element, bounds) = self.translate((field.get_type_name)(), field.size)?;
            fields += &format!("    {element} {field_name}{bounds};\n");
            asserts +=
                &assert(format!("DEVICE_GLOBAL_OFFSET_({name}, {field_name}) == {}", field.offset));
        }
        self.structs += &format!("\nstruct alignas({alignment}) {name} {{\n{fields}}};\n{asserts}");
        Ok(())
    }
}
