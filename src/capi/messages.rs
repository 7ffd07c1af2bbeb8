//! Rewrites an error's message for a C caller.

use crate::Error;
use crate::format::symbol::demangle;

/// The Rust names that messages use, each with its counterpart. None is a prefix of a later one.
const C_NAMES: &[(&str, &str)] = &[
    ("Image::prepare", "dg_prepare_begin"),
    ("Image::variable", "dg_image_variable"),
    ("Manifest::allow_undeclared", "DG_MANIFEST_ALLOW_UNDECLARED"),
    ("Manifest::image_scope", "DG_GLOBAL_IMAGE_SCOPE"),
    ("Manifest::names", "DG_GLOBAL_CUH"),
    ("Placement::Device", "DG_PLACEMENT_DEVICE"),
    ("Placement::PinnedHost", "DG_PLACEMENT_PINNED_HOST"),
    ("Placement::Shared", "DG_PLACEMENT_SHARED"),
    ("access is None", "access is DG_ACCESS_NONE"),
    ("access is Read", "access is DG_ACCESS_READ"),
    ("access is Write", "access is DG_ACCESS_WRITE"),
];

/// Returns the name in the source for a mangled one, or for a DPC++ id. The id of a global with
/// internal linkage has a prefix that is unique to its file.
fn demangle_id(id: &str) -> Option<String> {
    let prefixed = id.strip_prefix("uid").and_then(|rest| rest.split_once("___"));
    let symbol = prefixed.map_or(id, |(_, symbol)| symbol);
    let symbol = symbol.strip_suffix(".unlisted").unwrap_or(symbol);
    Some(demangle(symbol)).filter(|name| name != symbol).map(Into::into)
}

pub(super) fn translate_message(error: &Error) -> String {
    let (message, mut translated) = (error.to_string(), String::new());
    // Names are quoted, so the parts alternate between the library's text and the caller's.
    for (index, part) in message.split('"').enumerate() {
        translated += if index > 0 { "\"" } else { "" };
        translated += &match index % 2 {
            0 => C_NAMES.iter().fold(part.to_owned(), |text, (rust, c)| text.replace(rust, c)),
            _ if translated.ends_with("symbol \"") => part.into(),
            _ => demangle_id(part).unwrap_or_else(|| part.into()),
        };
    }
    translated
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::ErrorKind;

    #[test]
    fn demangles_ids_and_keeps_symbols_and_other_names() {
        for (id, name) in [
            ("_ZN7physics4gainE", "physics::gain"),
            ("uid0088ade720bcadbc____ZL4bias", "bias"),
            ("_Z4gain.unlisted", "gain"),
            ("uid___Image::variable", "uid___Image::variable"),
        ] {
            let error = Error::new(ErrorKind::NotFound, "no symbol \"_Z1x\"; use Image::variable");
            let expected = format!("global \"{name}\": no symbol \"_Z1x\"; use dg_image_variable");
            assert_eq!(translate_message(&error.for_global(id)), expected);
        }
    }

    fn list_string_literals(directory: &Path, literals: &mut Vec<String>) {
        for path in std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() && !path.ends_with("testing") {
                list_string_literals(&path, literals);
            } else if path.extension().is_some_and(|end| end == "rs")
                && !path.ends_with("misuse.rs")
            {
                let source = std::fs::read_to_string(&path).unwrap();
                let lines = source.lines().take_while(|line| *line != "mod tests {");
                let code: String =
                    lines.filter(|line| !line.trim_start().starts_with("//")).collect();
                let code = code.replace("\\\"", "").replace("'\"'", "");
                literals.extend(code.split('"').skip(1).step_by(2).map(Into::into));
            }
        }
    }

    #[test]
    fn translates_every_method_of_an_image_or_a_manifest_that_a_message_names() {
        let mut literals = Vec::new();
        list_string_literals(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &mut literals);
        let has_rust_name = |text: &String| text.contains("Image::") || text.contains("Manifest::");
        literals.retain(has_rust_name);
        assert!(literals.len() > C_NAMES.len() / 2);
        let translated =
            literals.iter().map(|text| translate_message(&Error::new(ErrorKind::Driver, text)));
        assert_eq!(translated.filter(has_rust_name).collect::<Vec<_>>(), [""; 0]);
    }
}
