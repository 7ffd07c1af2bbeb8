//! The few names and programs that steps choose from. Few, so that steps meet, and so that a real
//! driver compiles each program once.

use std::sync::LazyLock;

use super::Name::{self, *};
use super::{Extent, Options};
use crate::Declaration;
use crate::testing::Program;

pub(super) const CONTEXTS: usize = 3;
pub(super) const NATIVE_OF: [usize; CONTEXTS] = [0, 1, 0];
pub(super) const REGISTRY_OF: [usize; CONTEXTS] = [0, 0, 1];
pub(super) const QUEUES: usize = 4;
pub(super) const PROGRAMS: usize = 6;

pub(super) const NAMES: [(Name, &str, usize); 14] = [
    (Word, "WORD", 4),
    (Flag, "FLAG", 4),
    (Pointer, "POINTER", 8),
    (Triple, "TRIPLE", 12),
    (Row, "ROW", 24),
    (Line, "LINE", 64),
    (Odd, "ODD", 3),
    (Empty, "EMPTY", 0),
    (Page, "PAGE", 4104),
    (Large, "LARGE", 66_000),
    (Huge, "LARGEST", (4 << 20) + 4),
    (Gain, "GAIN", 20),
    (Private, "OWN", 8),
    (Table, "TABLE", 16),
];

impl Name {
    pub(super) fn text(self) -> &'static str {
        NAMES[self as usize].1
    }

    pub(super) fn size(self) -> usize {
        NAMES[self as usize].2
    }

    pub(super) fn is_variable(self) -> bool {
        self >= Private
    }

    /// The programs that hold this variable, each with the variable's number in it.
    pub(super) fn holders(self) -> impl Iterator<Item = (usize, usize)> {
        (0..PROGRAMS).filter_map(move |number| {
            Some((number, program(number).symbols.iter().position(|each| each.0 == self)?))
        })
    }

    /// The key of one of the name's host addresses; null for 0.
    pub(super) fn host_address(self, which: u8) -> *const u8 {
        let which = usize::from(which % 3);
        std::ptr::without_provenance(which * 0x1000 + which.min(1) * 16 * self as usize)
    }
}

/// A program, with the name and size of each symbol.
pub(super) struct Known {
    pub program: Program,
    pub symbols: Vec<(Name, usize)>,
}

pub(super) fn program(number: usize) -> &'static Known {
    static KNOWN: LazyLock<[Known; PROGRAMS]> = LazyLock::new(|| {
        let known = |seed, allow_undeclared, longer: Option<Name>, names: &[Name]| {
            let size = |name: Name| name.size() + 4 * usize::from(longer == Some(name));
            let symbols: Vec<_> = names.iter().map(|&name| (name, size(name))).collect();
            let mut program = Program { allow_undeclared, ..Program::default() };
            for &(name, size) in &symbols {
                match name {
                    Gain => program = program.constant(name.text(), size),
                    _ if name.is_variable() => {
                        program.variables.push((name.text().into(), pattern(seed, size)))
                    }
                    _ => program.globals.push((name.text().into(), size)),
                }
            }
            Known { program, symbols }
        };
        [
            known(10, false, None, &[Word, Pointer, Private, Gain]),
            known(20, false, None, &[Word, Row, Line, Pointer, Triple, Flag, Private, Table, Gain]),
            known(30, true, None, &[Flag, Page, Odd, Triple]),
            known(40, true, None, &[Word, Flag, Pointer, Table, Gain]),
            known(50, false, None, &[Word, Large]),
            known(60, false, Some(Word), &[Row, Word]),
        ]
    });
    &KNOWN[number]
}

/// Zeros for the seed 0, and otherwise bytes that show a wrong seed or a wrong offset.
pub(super) fn pattern(seed: u8, len: usize) -> Vec<u8> {
    const PERIOD: usize = 251;
    let byte = |index| if seed == 0 { 0 } else { seed.wrapping_add((7 * index) as u8) };
    let period: Vec<_> = (0..len.min(PERIOD)).map(byte).collect();
    let mut bytes = period.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

impl Extent {
    /// The offset and the length, in a global of `size` bytes.
    pub(super) fn within(self, size: usize) -> (usize, usize) {
        match self {
            Self::Whole => (0, size),
            Self::Part(offset, len) => {
                let offset = usize::from(offset) % size.max(1);
                (offset, (usize::from(len) + 1) % (size - offset + 1))
            }
            Self::PastTheEnd => (size, 1),
            Self::Overflowing => (usize::MAX, 2),
        }
    }
}

impl Options {
    pub(super) fn size(&self, name: Name) -> usize {
        name.size() + 4 * usize::from(self.longer)
    }

    pub(super) fn asked_alignment(&self) -> usize {
        1 << (self.log_alignment % 13)
    }

    pub(super) fn declaration(&self, name: Name) -> Declaration {
        let declaration = Declaration::new(name.text(), self.size(name))
            .initial(pattern(self.initial, self.size(name)))
            .align(self.asked_alignment())
            .placement(self.placement)
            .access(self.access)
            .host_address(name.host_address(self.host_address));
        let declaration = if name == Gain { declaration.constant() } else { declaration };
        if self.shared { declaration.shared() } else { declaration }
    }
}
