//! Loads an amdgcn ELF file into device memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use elf::abi::{
    EM_AMDGPU, ET_DYN, PF_X, PT_LOAD, PT_NOTE, SHF_ALLOC, SHT_RELA, STB_LOCAL, STT_OBJECT,
};
use elf::endian::LittleEndian;
use elf::note::Note;
use elf::segment::ProgramHeader;

use super::{Kernel, Metadata, Symbol, metadata};
use crate::config::{CONFIG, Processor, Release};
use crate::isa::Program;
use crate::memory::{Kind, Memory};
use crate::status::{Error, Status, require};
use crate::topology::{Agent, Grain, Pool};

type Elf<'a> = elf::ElfBytes<'a, LittleEndian>;

const MALFORMED: Error = Error::INVALID_CODE_OBJECT;
/// The ABI version byte of code object v4; v5 and v6 follow it.
const V4: u8 = 2;

impl From<elf::ParseError> for Error {
    fn from(_: elf::ParseError) -> Self {
        MALFORMED
    }
}

/// Returns the image's base address and its symbols.
pub(crate) fn load(
    memory: &mut Memory,
    gpu: usize,
    file: &[u8],
) -> Result<(u64, Vec<Symbol>), Error> {
    let elf = Elf::minimal_parse(file)?;
    check_target(&elf)?;
    let segments: Vec<_> = elf.segments().ok_or(MALFORMED)?.iter().collect();
    let loaded = || segments.iter().filter(|segment| segment.p_type == PT_LOAD);
    let size = loaded().map(|it| it.p_vaddr.saturating_add(it.p_memsz)).max().ok_or(MALFORMED)?;
    let text = loaded().find(|segment| segment.p_flags & PF_X != 0);
    let metadata = kernel_metadata(&elf, &segments)?;

    let mut found = Vec::new();
    let pool = Pool { owner: Agent::Gpu(gpu), grain: Grain::Coarse };
    let region = memory.add(Kind::Code, pool, size, |base, image| {
        for segment in loaded() {
            put(image, segment.p_vaddr, elf.segment_data(segment)?)?;
        }
        relocate(&elf, base, image)?;
        let program = Arc::new(match text {
            Some(text) => Program::new(base + text.p_vaddr, elf.segment_data(text)?),
            None => Program::new(base, &[]),
        });
        found = Image { elf: &elf, gpu, base, bytes: image, program, metadata }.symbols()?;
        Ok(())
    })?;
    Ok((region.base, found))
}

fn check_target(elf: &Elf<'_>) -> Status {
    let header = &elf.ehdr;
    let newest = if CONFIG.release == Release::V5_2 { V4 + 1 } else { V4 + 2 };
    require(header.e_machine == EM_AMDGPU && header.e_type == ET_DYN, MALFORMED)?;
    require((V4..=newest).contains(&header.abiversion), MALFORMED)?;
    let processor_fits = match (header.e_flags & 0xFF, CONFIG.processor) {
        (0x3F, Processor::Gfx90a) | (0x4C, Processor::Gfx942) => true,
        // gfx9-4-generic.
        (0x5F, Processor::Gfx942) => CONFIG.release == Release::V7,
        _ => false,
    };
    let feature_fits = |shift: u32, enabled: bool| match header.e_flags >> shift & 3 {
        2 => !enabled,
        3 => enabled,
        _ => true,
    };
    let fits = processor_fits && feature_fits(8, CONFIG.xnack) && feature_fits(10, CONFIG.sramecc);
    require(fits, Error::INCOMPATIBLE_ARGUMENTS)
}

fn kernel_metadata(
    elf: &Elf<'_>,
    segments: &[ProgramHeader],
) -> Result<BTreeMap<String, Metadata>, Error> {
    const NT_AMDGPU_METADATA: u64 = 32;
    let mut kernels = BTreeMap::new();
    for segment in segments.iter().filter(|segment| segment.p_type == PT_NOTE) {
        for note in elf.segment_data_as_notes(segment)? {
            if let Note::Unknown(note) = note
                && note.n_type == NT_AMDGPU_METADATA
            {
                kernels.extend(metadata::parse(note.desc).ok_or(MALFORMED)?);
            }
        }
    }
    Ok(kernels)
}

fn put(image: &mut [u8], offset: u64, bytes: &[u8]) -> Status {
    let place = image.get_mut(offset as usize..).and_then(|rest| rest.get_mut(..bytes.len()));
    place.ok_or(MALFORMED)?.copy_from_slice(bytes);
    Ok(())
}

fn relocate(elf: &Elf<'_>, base: u64, image: &mut [u8]) -> Status {
    const ABS32_LO: u32 = 1;
    const ABS32_HI: u32 = 2;
    const ABS64: u32 = 3;
    const ABS32: u32 = 6;
    const RELATIVE64: u32 = 13;
    let (symbols, _) = elf.dynamic_symbol_table()?.ok_or(MALFORMED)?;
    let sections = elf.section_headers().ok_or(MALFORMED)?.iter();
    for table in sections.filter(|it| it.sh_type == SHT_RELA && it.sh_flags as u32 & SHF_ALLOC != 0)
    {
        for relocation in elf.section_data_as_relas(&table)? {
            let symbol = symbols.get(relocation.r_sym as usize)?;
            require(relocation.r_sym == 0 || !symbol.is_undefined(), Error::VARIABLE_UNDEFINED)?;
            let value = base.wrapping_add(symbol.st_value).wrapping_add_signed(relocation.r_addend);
            let value = value.to_le_bytes();
            let bytes = match relocation.r_type {
                ABS64 | RELATIVE64 => &value[..],
                ABS32 | ABS32_LO => &value[..4],
                ABS32_HI => &value[4..],
                _ => return Err(MALFORMED),
            };
            put(image, relocation.r_offset, bytes)?;
        }
    }
    Ok(())
}

struct Image<'a> {
    elf: &'a Elf<'a>,
    gpu: usize,
    base: u64,
    bytes: &'a [u8],
    program: Arc<Program>,
    metadata: BTreeMap<String, Metadata>,
}

impl Image<'_> {
    /// Variables and kernel descriptors. As in ROCr, a function cannot be looked up.
    fn symbols(&self) -> Result<Vec<Symbol>, Error> {
        let (table, names) = self.elf.dynamic_symbol_table()?.ok_or(MALFORMED)?;
        table
            .iter()
            .filter(|it| it.st_symtype() == STT_OBJECT && it.st_bind() != STB_LOCAL)
            .filter(|it| !it.is_undefined())
            .map(|symbol| {
                let name = names.get(symbol.st_name as usize)?;
                let kernel = name.ends_with(".kd").then(|| self.kernel(name, symbol.st_value));
                Ok(Symbol {
                    name: name.into(),
                    gpu: self.gpu,
                    address: self.base.wrapping_add(symbol.st_value),
                    size: symbol.st_size,
                    kernel: kernel.map(|it| it.map(Arc::new).ok_or(MALFORMED)).transpose()?,
                })
            })
            .collect()
    }

    fn kernel(&self, symbol: &str, offset: u64) -> Option<Kernel> {
        const USES_DYNAMIC_STACK: u16 = 1 << 11;
        let descriptor = self.bytes.get(offset as usize..)?.get(..64)?;
        let word = |at: usize| descriptor[at..].first_chunk().copied().map(u32::from_le_bytes);
        let to_entry = i64::from_le_bytes(*descriptor[16..].first_chunk()?);
        let properties = word(56)? as u16;
        Some(Kernel {
            name: symbol.strip_suffix(".kd")?.into(),
            gpu: self.gpu,
            program: Arc::clone(&self.program),
            entry: (self.base + offset).wrapping_add_signed(to_entry),
            lds_bytes: word(0)?,
            private_bytes: word(4)?,
            resources: word(52)?,
            properties,
            // A v4 kernel counts its stack in its fixed size.
            dynamic_stack: properties & USES_DYNAMIC_STACK != 0 && self.elf.ehdr.abiversion > V4,
            metadata: self.metadata.get(symbol)?.clone(),
        })
    }
}
