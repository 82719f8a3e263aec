//! Finds the functions of a GPU image that can obtain a given variable's address.
//!
//! Code gets an address only through a relocation or, on AMD, by adding a constant to its program
//! counter. All such references are followed. If anything is not understood, the answer is that any
//! function may have the address.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;

use super::elf::{File, SYMBOL_SIZE, Section};
use super::{Machine, number};

const SECTION_RELA: u64 = 4;
const SECTION_REL: u64 = 9;
const FLAG_LOADED: u64 = 2;
const FLAG_CODE: u64 = 4;
const SYMBOL_OF_SECTION: u8 = 3;

/// A section's index, and an address in it. On AMD all sections share one address space, so the
/// index is always zero.
type Location = (u64, u64);
/// In a [`Location`], this stands for any address in the section.
const ANYWHERE: u64 = u64::MAX;

struct Graph<'a> {
    machine: Machine,
    file: File<'a>,
    /// Each reference, as the location that is referred to and the location that refers to it.
    references: BTreeSet<(Location, Location)>,
    /// The end of each function and variable, by its start.
    extents: BTreeMap<Location, u64>,
    names: Vec<(&'a str, Location)>,
}

/// As [`Image::users`](super::Image::users).
pub(super) fn users<'a>(
    bytes: &'a [u8],
    machine: Machine,
    is_target: &dyn Fn(&str) -> bool,
) -> Option<BTreeSet<&'a str>> {
    let graph = Graph::read(bytes, machine)?;
    let targets = graph.names.iter().filter(|(name, _)| is_target(name));
    let mut pending: Vec<Location> = targets.map(|&(_, start)| start).collect();
    let mut users = BTreeSet::new();
    while let Some(start) = pending.pop() {
        let section = start.0;
        let end = graph.extents[&start];
        let within = graph.references.range((start, (0, 0))..((section, end), (0, 0)));
        let anywhere_in_section = graph.references.range(((section, ANYWHERE), (0, 0))..);
        for &(_, from) in within.chain(anywhere_in_section.take_while(|(to, _)| to.0 == section)) {
            // A reference from outside any symbol is in a table of addresses or in stripped code.
            // Any function may use that, so give up.
            let user = graph.start_of(from)?;
            pending.extend(users.insert(user).then_some(user));
        }
    }
    let named = graph.names.iter().filter(|(_, start)| users.contains(start));
    Some(named.map(|&(name, _)| name).collect())
}

impl<'a> Graph<'a> {
    fn read(bytes: &'a [u8], machine: Machine) -> Option<Self> {
        let file = File::read(bytes).ok()?;
        let mut graph = Self {
            machine,
            file,
            references: BTreeSet::new(),
            extents: BTreeMap::new(),
            names: Vec::new(),
        };
        // Without sections there is no telling what is code.
        graph.file.sections.first()?;
        for index in 0..graph.file.sections.len() {
            let section = graph.file.sections[index];
            match section.kind {
                SECTION_RELA => graph.read_relocations(&section, 24)?,
                SECTION_REL if machine == Machine::Nvptx => graph.read_relocations(&section, 16)?,
                SECTION_REL => return None,
                _ if section.is_symbol_table() => graph.read_symbols(&section)?,
                _ if section.flags & FLAG_CODE != 0 && machine == Machine::Amdgcn => {
                    graph.read_amd_code(&section)?;
                }
                _ => {}
            }
        }
        Some(graph)
    }

    fn location(&self, section: u64, address: u64) -> Location {
        (if self.machine == Machine::Amdgcn { 0 } else { section }, address)
    }

    /// Whether a symbol in this section is one that CUDA's driver supplies, such as `malloc`. It has
    /// no address, so its index in the symbol table stands for one.
    fn is_import(&self, section: u64) -> bool {
        self.machine == Machine::Nvptx && section == 0
    }

    /// The start of the function or variable that holds `location`.
    fn start_of(&self, location: Location) -> Option<Location> {
        let (&start, &end) = self.extents.range(..=location).next_back()?;
        (start.0 == location.0 && location.1 < end).then_some(start)
    }

    fn read_symbols(&mut self, table: &Section<'a>) -> Option<()> {
        let strings = *self.file.sections.get(table.link as usize)?;
        for (index, record) in (0..).zip(table.bytes?.chunks_exact(SYMBOL_SIZE)) {
            let section = number::<2>(record, 6)?;
            if self.is_import(section) {
                self.extents.insert((0, index), index + 1);
                self.names.push((strings.string(number::<4>(record, 0)?)?, (0, index)));
            }
            let Some(symbol) = self.file.symbol(&strings, record)? else { continue };
            let is_code = self.file.sections[section as usize].flags & FLAG_CODE != 0;
            // Functions in one section of a cubin call each other without a relocation, so the
            // whole section counts as one function.
            let (start, end) = match self.machine {
                Machine::Nvptx if is_code => (0, ANYWHERE),
                _ if symbol.size == 0 => continue,
                _ => (symbol.value, symbol.value.checked_add(symbol.size)?),
            };
            let start = self.location(section, start);
            let known = self.extents.entry(start).or_default();
            *known = end.max(*known);
            self.names.push((symbol.name, start));
        }
        Some(())
    }

    fn read_relocations(&mut self, table: &Section<'a>, record_size: usize) -> Option<()> {
        // Debug information names variables too, but is never loaded.
        if table.info != 0 && self.file.sections.get(table.info as usize)?.flags & FLAG_LOADED == 0
        {
            return Some(());
        }
        let symbols = self.file.sections.get(table.link as usize)?.bytes?;
        for record in table.bytes?.chunks_exact(record_size) {
            let index = number::<4>(record, 12)? as usize;
            let symbol = symbols.chunks_exact(SYMBOL_SIZE).nth(index)?;
            let section = number::<2>(symbol, 6)?;
            let address = match index {
                _ if self.is_import(section) => index as u64,
                0 => number::<8>(record, 16).unwrap_or_default(),
                _ if symbol[4] & 0xf == SYMBOL_OF_SECTION => ANYWHERE,
                _ => number::<8>(symbol, 8)?,
            };
            let to = self.location(section, address);
            self.references.insert((to, self.location(table.info, number::<8>(record, 0)?)));
        }
        Some(())
    }

    /// Finds the addresses that AMD code computes from its program counter.
    ///
    /// Instructions vary in length, and are not decoded here. Every word is treated as a possible
    /// instruction, which may find false references but misses no real one.
    fn read_amd_code(&mut self, code: &Section<'a>) -> Option<()> {
        /// How many words after `s_getpc_b64` to search for the addition. gfx12 puts a few
        /// instructions between the two.
        const REACH: usize = 4;
        let words = code.bytes?.as_chunks::<4>().0;
        for (index, &word) in words.iter().enumerate() {
            // `s_getpc_b64`, whose opcode differs between gfx9, gfx10 and gfx11.
            let [0, 0x1c | 0x1f | 0x47, register @ 0x80..=0xff, 0xbe] = word else { continue };
            let register = register & 0x7f;
            // `s_add_u32` of that register and the constant in the next word.
            let addition = [register, 0xff, register, 0x80];
            let mut pairs = words[index + 1..].windows(2).take(REACH);
            let distance = i32::from_le_bytes(pairs.find(|pair| pair[0] == addition)?[1]);
            let from = code.address.checked_add(4 * index as u64)?;
            let to = from.wrapping_add(4).wrapping_add_signed(distance.into());
            self.references.insert(((0, to), (0, from)));
        }
        Some(())
    }
}
