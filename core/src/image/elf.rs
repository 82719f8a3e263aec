//! Reads the sections and symbols of ELF files.
//!
//! xmas-elf panics on a bad offset or alignment. So it is only given an aligned copy of the file's
//! header, and the tables are read here.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use xmas_elf::header;

use super::{Target, damaged, number, slice};
use crate::Result;

const HEADER_SIZE: usize = 64;
const PROGRAM_HEADER_SIZE: u16 = 56;
const SECTION_HEADER_SIZE: u16 = 64;
pub(super) const SYMBOL_SIZE: usize = 24;

const SECTION_SYMTAB: u64 = 2;
const SECTION_NOBITS: u64 = 8;
const SECTION_DYNSYM: u64 = 11;
/// Vendors' section types start here. Some of NVIDIA's have a size but no bytes in the file.
const SECTION_VENDOR: u64 = 0x7000_0000;

/// What a symbol names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SymbolKind {
    /// Code.
    Function,
    /// Anything else.
    Data,
}

/// Something that an image defines.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Symbol<'a> {
    /// Its name.
    pub name: &'a str,
    /// Code or data.
    pub kind: SymbolKind,
    /// Its address within the image.
    pub value: u64,
    /// Its size in bytes.
    pub size: u64,
    /// Its initial contents. A variable that starts as zeros has none in the file.
    pub bytes: Option<&'a [u8]>,
}

/// An image's symbols, by name.
#[derive(Clone, Debug, Default)]
pub struct Symbols<'a>(BTreeMap<&'a str, Symbol<'a>>);

impl<'a> Symbols<'a> {
    /// The symbol with this name.
    pub fn get(&self, name: &str) -> Option<&Symbol<'a>> {
        self.0.get(name)
    }

    /// All the symbols, in order of name.
    pub fn iter(&self) -> impl Iterator<Item = &Symbol<'a>> {
        self.0.values()
    }

    /// The number of threads in a wave, for an AMD image. The compiler chooses 32 or 64, so this
    /// may differ from the device's default.
    #[doc(hidden)]
    pub fn amd_wave_size(&self) -> Option<u32> {
        /// The byte and the bit of a kernel descriptor that ask for waves of 32.
        const WAVE_32: (usize, u8) = (57, 1 << 2);
        let descriptors = self.iter().filter(|symbol| symbol.name.ends_with(".kd"));
        let flags = descriptors.filter_map(|symbol| symbol.bytes?.get(WAVE_32.0));
        flags.map(|flags| if flags & WAVE_32.1 == 0 { 64 } else { 32 }).max()
    }
}

#[derive(Clone, Copy)]
pub(super) struct Section<'a> {
    name: u64,
    pub(super) kind: u64,
    pub(super) flags: u64,
    pub(super) address: u64,
    pub(super) link: u64,
    /// For relocations, the section that they change.
    pub(super) info: u64,
    pub(super) bytes: Option<&'a [u8]>,
}

pub(super) struct File<'a> {
    pub(super) sections: Vec<Section<'a>>,
    section_names: usize,
}

#[repr(align(8))]
struct AlignedHeader([u8; HEADER_SIZE]);

/// `count` records of `size` bytes at `offset`.
fn table(bytes: &[u8], offset: u64, count: u16, size: u16) -> Option<core::slice::Chunks<'_, u8>> {
    Some(slice(bytes, offset, u64::from(count) * u64::from(size))?.chunks(size.into()))
}

impl<'a> Section<'a> {
    fn read(file: &'a [u8], header: &[u8]) -> Option<Self> {
        let kind = number::<4>(header, 4)?;
        let bytes = slice(file, number::<8>(header, 24)?, number::<8>(header, 32)?);
        if bytes.is_none() && kind != SECTION_NOBITS && kind < SECTION_VENDOR {
            return None;
        }
        Some(Self {
            name: number::<4>(header, 0)?,
            kind,
            flags: number::<8>(header, 8)?,
            address: number::<8>(header, 16)?,
            link: number::<4>(header, 40)?,
            info: number::<4>(header, 44)?,
            bytes: bytes.filter(|_| kind != SECTION_NOBITS),
        })
    }

    pub(super) fn is_symbol_table(&self) -> bool {
        matches!(self.kind, SECTION_SYMTAB | SECTION_DYNSYM)
    }

    pub(super) fn string(&self, offset: u64) -> Option<&'a str> {
        let rest = self.bytes?.get(usize::try_from(offset).ok()?..)?;
        core::ffi::CStr::from_bytes_until_nul(rest).ok()?.to_str().ok()
    }
}

impl<'a> File<'a> {
    pub(super) fn read(bytes: &'a [u8]) -> Result<Self> {
        let aligned =
            AlignedHeader(*bytes.first_chunk().ok_or_else(|| damaged("it is cut short"))?);
        if aligned.0[4..6] != [2, 1] {
            return Err(damaged("it is not 64-bit little-endian ELF"));
        }
        let header = header::parse_header(&aligned.0).map_err(damaged)?.pt2;
        if (header.ph_count() > 0 && header.ph_entry_size() != PROGRAM_HEADER_SIZE)
            || (header.sh_count() > 0 && header.sh_entry_size() != SECTION_HEADER_SIZE)
        {
            return Err(damaged("its headers have the wrong size"));
        }
        let in_file = |segment: &[u8]| {
            slice(bytes, number::<8>(segment, 8)?, number::<8>(segment, 32)?).map(drop)
        };
        table(bytes, header.ph_offset(), header.ph_count(), PROGRAM_HEADER_SIZE)
            .and_then(|mut segments| segments.try_for_each(in_file))
            .ok_or_else(|| damaged("a segment lies outside it"))?;
        let sections = table(bytes, header.sh_offset(), header.sh_count(), SECTION_HEADER_SIZE)
            .and_then(|headers| headers.map(|header| Section::read(bytes, header)).collect())
            .ok_or_else(|| damaged("a section lies outside it"))?;
        Ok(Self { sections, section_names: header.sh_str_index().into() })
    }

    /// Reads one record of a symbol table. Returns `None` if the record is damaged, and
    /// `Some(None)` if it is not a function or variable that the image defines.
    pub(super) fn symbol(&self, names: &Section<'a>, record: &[u8]) -> Option<Option<Symbol<'a>>> {
        let name = names.string(number::<4>(record, 0)?)?;
        let value = number::<8>(record, 8)?;
        let size = number::<8>(record, 16)?;
        let kind = match record[4] & 0xf {
            2 => SymbolKind::Function,
            // The symbols of sections and of source files.
            3 | 4 => return Some(None),
            _ => SymbolKind::Data,
        };
        let index = number::<2>(record, 6)? as usize;
        let section = self.sections.get(index).filter(|_| index != 0 && !name.is_empty());
        Some(section.map(|section| {
            let offset = value.checked_sub(section.address);
            let bytes = section.bytes.zip(offset).and_then(|(bytes, at)| slice(bytes, at, size));
            Symbol { name, kind, value, size, bytes }
        }))
    }
}

/// Checks that every table lies within the file, and says what the file was built for.
pub(super) fn check(bytes: &[u8]) -> Result<Target> {
    File::read(bytes)?;
    let field = |value: Option<u64>| value.ok_or_else(|| damaged("it is cut short"));
    Target::of_elf(field(number::<2>(bytes, 18))?, bytes[8], field(number::<4>(bytes, 48))? as u32)
}

/// The symbols that the file defines.
pub(super) fn symbols(bytes: &[u8]) -> Result<Symbols<'_>> {
    let file = File::read(bytes)?;
    let mut symbols = BTreeMap::new();
    // Read the dynamic table last, so that an export replaces a local symbol of the same name.
    for kind in [SECTION_SYMTAB, SECTION_DYNSYM] {
        let Some(table) = file.sections.iter().find(|section| section.kind == kind) else {
            continue;
        };
        let names = file.sections.get(table.link as usize);
        for record in table.bytes.unwrap_or_default().chunks_exact(SYMBOL_SIZE) {
            let symbol = names
                .and_then(|names| file.symbol(names, record))
                .ok_or_else(|| damaged("a symbol's name lies outside it"))?;
            symbols.extend(symbol.map(|symbol| (symbol.name, symbol)));
        }
    }
    Ok(Symbols(symbols))
}

/// The contents of the section with this name.
pub(super) fn section<'a>(bytes: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let file = File::read(bytes).ok()?;
    let names = file.sections.get(file.section_names)?;
    file.sections.iter().find(|section| names.string(section.name) == Some(name))?.bytes
}
