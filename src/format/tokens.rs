//! Splits PTX into words and punctuation, skipping comments and strings.

use memchr::{memchr, memchr3, memmem};

static IS_WORD_BYTE: [bool; 256] = {
    let (mut table, mut byte) = ([false; 256], 0_u8);
    while byte.is_ascii() {
        table[byte as usize] = byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'$';
        byte += 1;
    }
    table
};

pub(super) struct Tokens<'a> {
    /// The text that has not been read.
    pub rest: &'a [u8],
    /// The text ended inside a comment or a string.
    pub is_truncated: bool,
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { rest: text, is_truncated: false }
    }

    /// Skips a comment or a string, if one starts here. PTX strings have no escapes.
    fn skip_comment_or_string(&mut self) -> bool {
        let len = match self.rest {
            [b'/', b'/', ..] => memchr(b'\n', self.rest).or(Some(self.rest.len())),
            [b'/', b'*', inside @ ..] => memmem::find(inside, b"*/").map(|end| end + 4),
            [b'"', inside @ ..] => memchr(b'"', inside).map(|end| end + 2),
            _ => return false,
        };
        self.is_truncated |= len.is_none();
        self.rest = &self.rest[len.unwrap_or(self.rest.len())..];
        true
    }

    #[inline(always)]
    fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.rest.first()? {
                ..=b' ' => self.rest = &self.rest[1..],
                b'/' | b'"' if self.skip_comment_or_string() => {}
                byte => return Some(byte),
            }
        }
    }

    #[inline(always)]
    pub fn next_punctuation(&mut self) -> Option<u8> {
        self.peek().inspect(|_| self.rest = &self.rest[1..])
    }

    /// Skips `punctuation` if it is next, and tells whether it was.
    #[inline(always)]
    pub fn consume(&mut self, punctuation: u8) -> bool {
        self.peek() == Some(punctuation) && self.next_punctuation().is_some()
    }

    /// Returns a directive, a name or a number, in ASCII. It is empty at anything else.
    #[inline(always)]
    pub fn next_word(&mut self) -> &'a [u8] {
        let sigil = usize::from(matches!(self.peek(), Some(b'.' | b'%')));
        let len = self.rest[sigil..].iter().take_while(|&&byte| IS_WORD_BYTE[usize::from(byte)]);
        let (word, rest) = self.rest.split_at(sigil + len.count());
        self.rest = rest;
        word
    }

    /// Skips to the end of the braces that were just opened, and tells whether they are closed.
    /// It searches instead of tokenising, since kernels and tables can be megabytes long.
    pub fn skip_braces(&mut self) -> bool {
        let mut depth = 1_usize;
        while depth > 0 {
            let Some(found) = memchr3(b'{', b'}', b'/', self.rest) else { return false };
            let rest_len = self.rest.len() - found;
            while let Some(before) = self.rest.len().checked_sub(rest_len)
                && let Some(quote) = memchr(b'"', &self.rest[..before])
            {
                self.rest = &self.rest[quote..];
                self.skip_comment_or_string();
            }
            // Otherwise the byte found was inside a string.
            if let Some(before) = self.rest.len().checked_sub(rest_len) {
                self.rest = &self.rest[before..];
                if !self.skip_comment_or_string() {
                    depth += usize::from(self.rest[0] == b'{');
                    depth -= usize::from(self.rest[0] == b'}');
                    self.rest = &self.rest[1..];
                }
            }
        }
        true
    }
}

/// Every global has a descriptor of 19 digits, and this takes a quarter of the time of a loop.
#[inline]
fn parse_eight_digits(digits: [u8; 8]) -> Option<u64> {
    const ONES: u64 = u64::MAX / 255;
    let digits = u64::from_le_bytes(digits) ^ (ONES * u64::from(b'0'));
    ((digits | digits.wrapping_add(ONES * 6)) & (ONES * 0xF0) == 0).then_some(())?;
    let pairs = (digits * 10 + (digits >> 8)) & 0x00FF_00FF_00FF_00FF;
    let quads = (pairs * 100 + (pairs >> 16)) & 0x0000_FFFF_0000_FFFF;
    Some((quads * 10_000 + (quads >> 32)) & 0xFFFF_FFFF)
}

/// Parses an integer literal, or the bits of a hexadecimal float.
#[inline]
pub(super) fn parse_number(word: &[u8]) -> Option<u64> {
    let parse = |digits: &[u8], radix: u32| {
        digits.iter().try_fold(0_u64, |value, &digit| {
            value.checked_mul(radix.into())?.checked_add(char::from(digit).to_digit(radix)?.into())
        })
    };
    match word.strip_suffix(b"U").unwrap_or(word) {
        [b'0', b'x' | b'X' | b'f' | b'F' | b'd' | b'D', digits @ ..] => parse(digits, 16),
        [b'0', b'b' | b'B', digits @ ..] => parse(digits, 2),
        [b'0', digits @ ..] => parse(digits, 8),
        [] => None,
        digits => {
            let (head, groups) = digits.as_rchunks::<8>();
            let append = |value: u64, group| {
                value.checked_mul(100_000_000)?.checked_add(parse_eight_digits(group)?)
            };
            groups.iter().copied().try_fold(parse(head, 10)?, append)
        }
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn parses_decimal_numbers_as_the_standard_library_does(word in "[1-9][0-9]{0,12}[/:a]?[0-9]{0,12}") {
        assert_eq!(parse_number(word.as_bytes()), word.parse().ok());
    }
}
