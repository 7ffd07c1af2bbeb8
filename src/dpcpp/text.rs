//! The syntax of a `.prop` file: `[set]` lines, each followed by `name=type|value` lines.

use std::borrow::Cow;

use crate::error::error;
use crate::{Result, limits};

const BYTE_ARRAY: &str = "2";

/// A value that has not been decoded.
pub(super) struct Value<'a> {
    kind: &'a str,
    text: &'a str,
}

impl Value<'_> {
    pub fn bytes(&self) -> Result<Cow<'static, [u8]>, String> {
        if self.kind != BYTE_ARRAY {
            return Err("it is not a byte array".into());
        }
        decode(self.text).map(Into::into).ok_or_else(|| "its value is not base64".into())
    }
}

/// Gives each property with its set and its name.
pub(super) fn read(
    bytes: &[u8],
    mut property: impl FnMut(&str, &str, Value<'_>) -> Result<()>,
) -> Result<()> {
    limits::check("the size of the properties", bytes.len(), limits::MAX_IMAGE_BYTES)?;
    let text = std::str::from_utf8(bytes)
        .map_err(|cause| error!(MalformedImage, "the properties are not UTF-8 text: {cause}"))?;
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\0');
    let mut set = None;
    for (number, line) in (1_usize..).zip(text.lines().map(str::trim)) {
        let split = || {
            let (name, typed) = line.split_once('=')?;
            typed.split_once('|').map(|(kind, text)| (name, Value { kind, text }))
        };
        if let Some(name) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            set = Some(name);
        } else if let (Some(set), Some((name, value))) = (set, split()) {
            property(set, name, value)?;
        } else if !line.is_empty() {
            let start: String = line.chars().take(80).collect();
            return Err(error!(
                MalformedImage,
                "line {number} of the properties is neither a [set] nor a property in one: {start:?}"
            ));
        }
    }
    Ok(())
}

/// LLVM's base64 has the usual alphabet, but takes the low bits first and has no padding.
fn decode(text: &str) -> Option<Vec<u8>> {
    let (mut bytes, mut pending, mut bits) = (Vec::with_capacity(text.len() / 4 * 3 + 2), 0_u32, 0);
    for character in text.bytes() {
        let digit = match character {
            b'A'..=b'Z' => character - b'A',
            b'a'..=b'z' => character - b'a' + 26,
            b'0'..=b'9' => character - b'0' + 52,
            b'+' => 62,
            b'/' => 63,
            _ => return None,
        };
        (pending, bits) = (pending | u32::from(digit) << bits, bits + 6);
        if bits >= 8 {
            bytes.push(pending as u8);
            (pending, bits) = (pending >> 8, bits - 8);
        }
    }
    (pending == 0 && bits < 6).then_some(bytes)
}
