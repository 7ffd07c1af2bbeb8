//! Converts between a variable's name in the source, such as `physics::GAIN`, and its symbol.

use std::borrow::Cow;
use std::fmt::{self, Write};

use cpp_demangle::{DemangleOptions, Symbol};

use crate::limits::MAX_SYMBOL_BYTES;

/// Returns the symbol of a variable with external linkage that is not a template.
pub(crate) fn mangle(name: &str) -> Cow<'_, str> {
    if !name.contains("::") {
        return name.into();
    }
    let mut symbol = String::from("_ZN");
    for part in name.split("::") {
        let _infallible = write!(symbol, "{}{part}", part.len());
    }
    (symbol + "E").into()
}

/// Returns the name in the source, [normalised](normalise), without unnamed namespaces or what
/// nvcc adds to keep a `static` variable apart from other files'.
#[inline]
pub(crate) fn demangle(symbol: &str) -> Cow<'_, str> {
    if !symbol.starts_with('_') {
        return symbol.into();
    }
    let symbol = strip_file_prefix(symbol).unwrap_or(symbol);
    let name = demangle_nested_name(symbol).or_else(|| demangle_any_name(symbol));
    name.map_or(symbol.into(), Into::into)
}

/// Gives one spelling to a name with template arguments.
pub(crate) fn normalise(name: &str) -> Cow<'_, str> {
    if !name.contains(['<', '(']) {
        return name.into();
    }
    name.replace("unsigned int", "unsigned").replace(' ', "").into()
}

#[inline]
pub(super) fn is_in_unnamed_namespace(symbol: &str) -> bool {
    symbol.starts_with('_') && symbol.contains("_GLOBAL__N_")
}

/// Separate compilation calls a `static` variable `__nv_static_LENGTH_FILE_SYMBOL`.
fn strip_file_prefix(symbol: &str) -> Option<&str> {
    let (length, rest) = symbol.strip_prefix("__nv_static_")?.split_once('_')?;
    rest.get(length.parse().ok()?..)?.strip_prefix('_').filter(|symbol| !symbol.is_empty())
}

/// The inverse of `mangle`. It takes a twentieth of the demangler's time, which a module with
/// thousands of globals in a namespace would spend on every load.
fn demangle_nested_name(symbol: &str) -> Option<String> {
    let mut rest = symbol.strip_circumfix("_ZN", "E")?;
    let mut name = String::with_capacity(symbol.len());
    while !rest.is_empty() {
        let (digits, after) = rest.split_at(rest.bytes().position(|byte| !byte.is_ascii_digit())?);
        let (part, after) = after.split_at_checked(digits.parse().ok()?)?;
        if part.starts_with('_') {
            return None;
        }
        name.extend([if name.is_empty() { "" } else { "::" }, part]);
        rest = after;
    }
    (!name.is_empty()).then_some(name)
}

/// Bounds the output, which substitutions can make exponentially longer than the symbol.
struct BoundedText(String);

impl Write for BoundedText {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0 += text;
        if self.0.len() > MAX_SYMBOL_BYTES { Err(fmt::Error) } else { Ok(()) }
    }
}

fn demangle_any_name(symbol: &str) -> Option<String> {
    (symbol.starts_with("_Z") && symbol.len() <= MAX_SYMBOL_BYTES).then_some(())?;
    let (options, mut text) =
        (DemangleOptions::new().hide_expression_literal_types(), BoundedText(String::new()));
    Symbol::new(symbol).ok()?.structured_demangle(&mut text, &options).ok()?;
    let mut name = text.0.replace("(anonymous namespace)::", "");
    while let Some(start) = name.find("_INTERNAL_")
        && let Some(len) = name[start..].find("::")
    {
        name.replace_range(start..start + len + 2, "");
    }
    Some(normalise(&name).into_owned())
}
