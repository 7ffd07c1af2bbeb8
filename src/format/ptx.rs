//! Lists the variables of PTX text.

use std::borrow::Cow;
use std::mem;

use hashbrown::{HashMap, HashSet};

use super::header::Contents;
use super::tokens::{Tokens, parse_number};
use super::variable::{Initialiser, Variable, Visitor};
use crate::error::{Error, Result, copy_to_vec, error};

/// Returns the text that the driver reads: from after a byte-order mark to the first NUL.
pub(super) fn extract_text(image: &[u8]) -> Result<&[u8]> {
    let text = &image[..memchr::memchr(0, image).unwrap_or(image.len())];
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    if Tokens::new(text).next_word() == b".version" {
        return Ok(text);
    }
    let cause = match text.contains(&b'\r') && !text.contains(&b'\n') {
        true => "its lines end in CR alone, so a comment hides its .version",
        false => "it does not begin with .version in ASCII or UTF-8",
    };
    Err(error!(
        MalformedImage,
        "the image is not a cubin, a fatbin or PTX: {cause}; for another format, pass a manifest"
    ))
}

fn truncated_error(inside: &str) -> Error {
    error!(MalformedImage, "the PTX is truncated: it ends inside {inside}")
}

pub(super) fn visit_variables<'a>(image: &'a [u8], visit: Visitor<'a, '_>) -> Result<()> {
    let mut tokens = Tokens::new(extract_text(image)?);
    // A parameter can be `.ptr .global`.
    let (mut previous, mut is_in_parameters) = (&b""[..], false);
    loop {
        let word = tokens.next_word();
        match word {
            b".global" | b".const" if !is_in_parameters => {
                read_declaration(&mut tokens, word == b".const", previous == b".extern", visit)?;
            }
            b"" => match tokens.next_punctuation() {
                Some(b'{') if !tokens.skip_braces() => return Err(truncated_error("a function")),
                Some(parenthesis @ (b'(' | b')')) => is_in_parameters = parenthesis == b'(',
                Some(_) => {}
                None if tokens.is_truncated => {
                    return Err(truncated_error("a comment or a string"));
                }
                None => return Ok(()),
            },
            _ => {}
        }
        previous = word;
    }
}

/// Reads `... .TYPE NAME[COUNT] = INITIALISER, NAME ...;`, after the state space.
#[inline]
fn read_declaration<'a>(
    tokens: &mut Tokens<'a>,
    is_constant: bool,
    is_extern: bool,
    visit: Visitor<'a, '_>,
) -> Result<()> {
    let (mut width, mut lane_count, mut symbol, mut count) = (0, 1, &b""[..], 1_usize);
    let mut initialiser = if is_extern { Initialiser::Extern } else { Initialiser::Bytes(&[]) };
    let default_initialiser = initialiser;
    // The compilers write this for every slot and descriptor.
    if let Some(rest) = tokens.rest.strip_prefix(b" .align 8 .u64 ") {
        (tokens.rest, width) = (rest, 8);
    }
    loop {
        match tokens.next_word() {
            [b'.', b'b' | b'u' | b's' | b'f', bits @ ..] => {
                width = parse_number(bits).map_or(width, |bits| bits as usize / 8);
            }
            [b'.', b'v', digits @ ..] => lane_count = parse_number(digits).unwrap_or(1) as usize,
            b"" => match tokens
                .next_punctuation()
                .ok_or_else(|| truncated_error("a declaration"))?
            {
                b'[' => {
                    let extent = parse_number(tokens.next_word()).unwrap_or(0);
                    count = count.saturating_mul(extent as usize);
                }
                b'=' => initialiser = Initialiser::Text { text: skip_initialiser(tokens), width },
                separator @ (b',' | b';') => {
                    // SAFETY: a word is ASCII.
                    let symbol = unsafe { str::from_utf8_unchecked(symbol) };
                    let size = count.saturating_mul(lane_count).saturating_mul(width);
                    visit(Variable { symbol, size, is_constant, offset: None, initialiser })?;
                    if separator == b';' {
                        return Ok(());
                    }
                    (count, initialiser) = (1, default_initialiser);
                }
                _ => {}
            },
            word => symbol = word,
        }
    }
}

#[inline]
fn skip_initialiser<'a>(tokens: &mut Tokens<'a>) -> &'a [u8] {
    let start = tokens.rest;
    if tokens.consume(b'{') {
        if !tokens.skip_braces() {
            tokens.rest = &[];
        }
    } else {
        while !tokens.next_word().is_empty()
            || (!matches!(tokens.rest.first(), Some(b',' | b';'))
                && tokens.next_punctuation().is_some())
        {}
    }
    &start[..start.len() - tokens.rest.len()]
}

/// Returns the variables that are named again after their declarations.
pub(super) fn list_used_symbols(image: &[u8]) -> Result<HashSet<Box<[u8]>>> {
    let mut is_declared = HashMap::new();
    visit_variables(image, &mut |variable| {
        is_declared.insert(variable.symbol.as_bytes(), false);
        Ok(())
    })?;
    let (mut tokens, mut used) = (Tokens::new(extract_text(image)?), HashSet::new());
    loop {
        let word = tokens.next_word();
        // Debug sections come last, and name every variable.
        if word == b".section" || word.is_empty() && tokens.next_punctuation().is_none() {
            return Ok(used);
        }
        if is_declared.get_mut(word).is_some_and(|is_declared| mem::replace(is_declared, true)) {
            used.insert(word.into());
        }
    }
}

/// Defines the slots that NVRTC leaves `.extern` with `-rdc`, as weak symbols.
pub(crate) fn define_extern_slots(text: &[u8]) -> Result<Cow<'_, [u8]>> {
    const EXTERN: &[u8] = b".extern .const .align 8 .b64 ";
    let mut starts = memchr::memmem::find_iter(text, EXTERN).peekable();
    if starts.peek().is_none() {
        return Ok(text.into());
    }
    let contents = Contents::collect(|visit| visit_variables(text, visit))?;
    let slots: HashSet<_> = contents.symbols.iter().map(|slot| slot.symbol.as_bytes()).collect();
    let mut defined = copy_to_vec(text)?;
    for start in starts {
        if slots.contains(Tokens::new(&text[start + EXTERN.len()..]).next_word()) {
            defined[start..][..".extern".len()].copy_from_slice(b".weak  ");
        }
    }
    Ok(defined.into())
}
