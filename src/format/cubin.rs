//! Validates a cubin, which is an ELF file, and lists its variables.

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, SectionHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, SectionTable, Sym, SymbolTable};

use super::variable::{Initialiser, Variable, Visitor};
use crate::error::{Error, Result, error};
use crate::limits;

pub(super) const MAGIC: &[u8] = b"\x7fELF";

/// NVIDIA's symbol type for variables in relocatable code.
const STT_CUDA_OBJECT: u8 = 13;
/// NVIDIA's section types for global, local, shared and reserved shared memory in relocatable
/// code. Like `SHT_NOBITS`, they have a size but no bytes in the file.
const SHT_CUDA_NOBITS: [u32; 4] = [0x7000_0007, 0x7000_0009, 0x7000_000A, 0x7000_0015];
/// NVIDIA's section type for the attributes of a module or a function.
const SHT_CUDA_INFO: u32 = 0x7000_0000;

type Header = FileHeader64<LE>;

fn damaged_error(cause: impl std::fmt::Display) -> Error {
    error!(MalformedImage, "the cubin is truncated or damaged: {cause}")
}

/// A cubin whose tables refer only to what exists.
struct Cubin<'a> {
    image: &'a [u8],
    header: &'a Header,
    sections: SectionTable<'a, Header>,
    symbols: SymbolTable<'a, Header>,
    section_names: &'a [u8],
    symbol_names: &'a [u8],
}

impl<'a> Cubin<'a> {
    fn parse(image: &'a [u8]) -> Result<Self> {
        let header = Header::parse(image).map_err(damaged_error)?;
        if header.e_machine(LE) != elf::EM_CUDA {
            return Err(error!(
                MalformedImage,
                "the image is an ELF file for the host, not a cubin"
            ));
        }
        let sections = header.sections(LE, image).map_err(damaged_error)?;
        let symbols = sections.symbols(LE, image, elf::SHT_SYMTAB).map_err(damaged_error)?;
        let read_strings = |index: object::SectionIndex| {
            let table = sections.section(index).map_err(damaged_error)?;
            let strings = table.data(LE, image).map_err(damaged_error)?;
            let end = memchr::memrchr(0, strings).filter(|_| table.sh_type(LE) == elf::SHT_STRTAB);
            let end =
                end.ok_or_else(|| damaged_error(format!("section {index} has no strings")))?;
            Ok::<_, Error>(&strings[..=end])
        };
        let section_names =
            read_strings(header.section_strings_index(LE, image).map_err(damaged_error)?)?;
        let symbol_names =
            if symbols.is_empty() { &[] } else { read_strings(symbols.string_section())? };
        let cubin = Self { image, header, sections, symbols, section_names, symbol_names };

        for (index, section) in sections.enumerate() {
            cubin.check_section(section).map_err(|field| {
                damaged_error(format!("section {index} has an invalid {field}"))
            })?;
        }
        for (index, symbol) in symbols.enumerate() {
            let section = symbols.symbol_section(LE, symbol, index).map_err(damaged_error)?;
            if symbol.st_name(LE) as usize >= symbol_names.len()
                || section.is_some_and(|section| section.0 >= sections.len())
            {
                return Err(damaged_error(format!(
                    "symbol {index} has an invalid name or section"
                )));
            }
        }
        for segment in header.program_headers(LE, image).map_err(damaged_error)? {
            segment
                .data(LE, image)
                .map_err(|()| damaged_error("a segment ends outside the file"))?;
        }
        Ok(cubin)
    }

    /// Returns the name of the first invalid field.
    fn check_section(&self, section: &SectionHeader64<LE>) -> Result<(), &'static str> {
        let require = |is_valid: bool, field| is_valid.then_some(()).ok_or(field);
        let (kind, flags) = (section.sh_type(LE), section.sh_flags(LE));
        let (link, info) = (section.sh_link(LE) as usize, section.sh_info(LE) as usize);
        let is_relocations = kind == elf::SHT_REL || kind == elf::SHT_RELA;

        require((section.sh_name(LE) as usize) < self.section_names.len(), "sh_name")?;
        self.read_data(section).ok_or("sh_offset or sh_size")?;
        // CUDA 12.0 links relocations to other sections than the symbol table.
        require(link < self.sections.len(), "sh_link")?;
        if kind == elf::SHT_SYMTAB {
            require(section.sh_entsize(LE) == size_of::<elf::Sym64<LE>>() as u64, "sh_entsize")?;
            require(info <= self.symbols.len(), "sh_info")
        } else if flags.contains(elf::SHF_EXECINSTR) {
            // The top byte is the function's register count.
            require(info % (1 << 24) < self.symbols.len(), "sh_info")
        } else if is_relocations {
            require((1..self.sections.len()).contains(&info), "sh_info")?;
            let mut entries = self.read_relocations(section).ok_or("sh_size or sh_entsize")?;
            require(entries.all(|(_, symbol)| symbol < self.symbols.len()), "relocation")
        } else {
            let links_section = flags.contains(elf::SHF_INFO_LINK)
                || flags.contains(elf::SHF_ALLOC)
                || kind.0 == SHT_CUDA_INFO;
            require(!links_section || info < self.sections.len(), "sh_info")
        }
    }

    /// Returns no bytes for a section that only reserves memory.
    fn read_data(&self, section: &SectionHeader64<LE>) -> Option<&'a [u8]> {
        if SHT_CUDA_NOBITS.contains(&section.sh_type(LE).0) {
            return Some(&[]);
        }
        section.data(LE, self.image).ok()
    }

    /// Returns the offset and the symbol index of each relocation.
    fn read_relocations(
        &self,
        section: &SectionHeader64<LE>,
    ) -> Option<impl Iterator<Item = (usize, usize)> + use<'a>> {
        let entry_size = match section.sh_type(LE) {
            elf::SHT_REL => size_of::<elf::Rel64<LE>>(),
            elf::SHT_RELA => size_of::<elf::Rela64<LE>>(),
            _ => return None,
        };
        let data = self.read_data(section).filter(|data| {
            section.sh_entsize(LE) == entry_size as u64 && data.len().is_multiple_of(entry_size)
        })?;
        Some(data.chunks(entry_size).map(|entry| {
            let [offset, info] = bytemuck::pod_read_unaligned::<[u64; 2]>(&entry[..16]);
            (u64::from_le(offset) as usize, (u64::from_le(info) >> 32) as usize)
        }))
    }
}

pub(super) fn validate(image: &[u8]) -> Result<()> {
    Cubin::parse(image).map(drop)
}

pub(super) fn is_relocatable(image: &[u8]) -> bool {
    Header::parse(image).is_ok_and(|header| header.e_type(LE) == elf::ET_REL)
}

pub(super) fn visit_variables<'a>(image: &'a [u8], visit: Visitor<'a, '_>) -> Result<()> {
    let cubin = Cubin::parse(image)?;
    let find_section = |name: &[u8]| {
        let mut sections = cubin.sections.enumerate();
        sections.find(|(_, section)| {
            cubin.section_names[section.sh_name(LE) as usize..].starts_with(name)
        })
    };
    let [constants, initialised, zeroed] =
        [&b".nv.constant3\0"[..], b".nv.global.init\0", b".nv.global\0"].map(find_section);
    let mut relocated: Vec<_> = (cubin.sections.iter())
        .filter(|section| initialised.is_some_and(|(index, _)| section.info_link(LE) == index))
        .filter_map(|section| cubin.read_relocations(section))
        .take(2)
        .flatten()
        .map(|(offset, _)| offset)
        .collect();
    relocated.sort_unstable();
    let is_laid_out = cubin.header.e_type(LE) == elf::ET_EXEC;

    for (index, symbol) in cubin.symbols.enumerate() {
        if symbol.st_type() != elf::STT_OBJECT && symbol.st_type().0 != STT_CUDA_OBJECT {
            continue;
        }
        let name = &cubin.symbol_names[symbol.st_name(LE) as usize..];
        let name_len = memchr::memchr(0, &name[..name.len().min(limits::MAX_SYMBOL_BYTES)]);
        let Some(Ok(name)) = name_len.map(|len| str::from_utf8(&name[..len])) else { continue };
        let (start, size) = (symbol.st_value(LE) as usize, symbol.st_size(LE) as usize);
        let owner = cubin.symbols.symbol_section(LE, symbol, index).map_err(damaged_error)?;
        let select = |section: Option<(_, _)>| section.filter(|&(index, _)| owner == Some(index));
        let is_constant = select(constants).is_some();

        let initialiser = if let Some((_, section)) = select(constants).or(select(initialised)) {
            let bytes = cubin.read_data(section).and_then(|data| data.get(start..)?.get(..size));
            let bytes =
                bytes.ok_or_else(|| damaged_error(format!("{name:?} exceeds its section")))?;
            let next = relocated.get(relocated.partition_point(|&offset| offset < start));
            match !is_constant && next.is_some_and(|&offset| offset < start + size) {
                true => Initialiser::Relocated,
                false => Initialiser::Bytes(bytes),
            }
        } else if select(zeroed).is_some() {
            Initialiser::Bytes(&[])
        } else {
            continue;
        };
        let offset = (is_constant && is_laid_out).then_some(start as u32);
        visit(Variable { symbol: name, size, is_constant, offset, initialiser })?;
    }
    Ok(())
}
