//! A module-scope variable, as the readers report it.

use smallvec::SmallVec;

use super::tokens::{Tokens, parse_number};
use crate::error::Result;

/// The start of a value. The remaining bytes are zeros.
pub(crate) type Prefix = SmallVec<u8, 16>;

pub(crate) type Visitor<'a, 'v> = &'v mut dyn FnMut(Variable<'a>) -> Result<()>;

pub(crate) struct Variable<'a> {
    pub symbol: &'a str,
    pub size: usize,
    pub is_constant: bool,
    /// The offset in the module's constant memory, if the image is already laid out.
    pub offset: Option<u32>,
    pub initialiser: Initialiser<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Initialiser<'a> {
    /// The start of the value.
    Bytes(&'a [u8]),
    /// PTX's `VALUE` or `{VALUE, ...}`, for elements of `width` bytes.
    Text { text: &'a [u8], width: usize },
    /// The value holds a device address.
    Relocated,
    /// Another file defines the variable.
    Extern,
}

impl Variable<'_> {
    /// Returns the last 8 bytes, if the initialiser gives them.
    #[inline]
    pub fn read_last_word(&self) -> Option<u64> {
        // The compilers write every slot and descriptor in one of these forms.
        if let Initialiser::Text { text, width: 8 } = self.initialiser
            && let Some(last) = match self.size {
                8 => Some(text),
                _ => text
                    .strip_circumfix(b" {-2401263026318606336, ", b"}")
                    .filter(|_| self.size == 16),
            }
            && let tokens = &mut Tokens::new(last)
            && let Some(word) = parse_literal(tokens).filter(|_| tokens.rest.is_empty())
        {
            return Some(word);
        }
        self.evaluate()
            .filter(|bytes| bytes.len() == self.size)?
            .last_chunk()
            .copied()
            .map(u64::from_le_bytes)
    }

    /// Returns `None` if the value is known only once the module is loaded.
    #[inline]
    pub fn evaluate(&self) -> Option<Prefix> {
        let prefix = match self.initialiser {
            Initialiser::Bytes(bytes) => Prefix::from(bytes),
            Initialiser::Text { text, width } => parse_literals(text, width)?,
            Initialiser::Relocated | Initialiser::Extern => return None,
        };
        (prefix.len() <= self.size).then_some(prefix)
    }
}

#[inline]
fn parse_literal(tokens: &mut Tokens<'_>) -> Option<u64> {
    let is_negative = tokens.consume(b'-');
    parse_number(tokens.next_word())
        .map(|value| if is_negative { value.wrapping_neg() } else { value })
}

fn parse_literals(text: &[u8], width: usize) -> Option<Prefix> {
    let mut tokens = Tokens::new(text);
    let mut prefix = Prefix::new();
    tokens.consume(b'{');
    loop {
        prefix.extend_from_slice_copy(parse_literal(&mut tokens)?.to_le_bytes().get(..width)?);
        match tokens.next_punctuation() {
            Some(b',') => {}
            Some(b'}') | None => return Some(prefix),
            Some(_) => return None,
        }
    }
}
