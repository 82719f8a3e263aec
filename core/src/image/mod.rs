//! Reads device images: ELF files and PTX text.
//!
//! Nothing here trusts its input: every table is bounds-checked before it is read.

mod elf;
mod references;
mod target;
mod wrapper;

use alloc::collections::BTreeSet;
use alloc::vec::Vec;

pub use elf::{Symbol, SymbolKind, Symbols};
pub use target::{Feature, Machine, Target};
pub use wrapper::is_wrapper;

use crate::{Error, Result, error};

/// The form of an image's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A shared object, cubin or AMD code object.
    Elf,
    /// PTX text, which the CUDA driver compiles.
    Ptx,
}

/// Code for one kind of device, whose structure has been checked.
#[derive(Clone, Debug)]
pub struct Image<'a> {
    bytes: &'a [u8],
    format: Format,
    target: Target,
}

impl<'a> Image<'a> {
    /// Reads an ELF file or PTX text, bare or inside clang's offload wrapper, at any alignment.
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let bytes = if is_wrapper(bytes) { wrapper::open(bytes)?.0 } else { bytes };
        match bytes {
            [0x7f, b'E', b'L', b'F', ..] => {
                Ok(Self { bytes, format: Format::Elf, target: elf::check(bytes)? })
            }
            [b'B', b'C', 0xc0, 0xde, ..] | [0xde, 0xc0, 0x17, 0x0b, ..] => Err(error!(
                Unsupported,
                "the device image is LLVM bitcode, and offramp has no compiler in it; \
                 rebuild without -fopenmp-target-jit"
            )),
            [0x50, 0xed, 0x55, 0xba, ..] => Err(error!(
                Unsupported,
                "the device image is a CUDA fat binary; give one cubin or PTX file instead"
            )),
            _ => match Target::of_ptx(bytes) {
                Some(target) => Ok(Self { bytes, format: Format::Ptx, target }),
                None => Err(damaged("it is neither ELF nor PTX")),
            },
        }
    }

    /// Reads each image in the `.llvm.offloading` section of a program or library.
    #[doc(hidden)]
    pub fn parse_section(mut section: &'a [u8]) -> Vec<Result<Self>> {
        let mut images = Vec::new();
        // The linker may pad between two wrappers.
        while let Some(start) = section.iter().position(|&byte| byte != 0) {
            let (image, rest) = match wrapper::open(&section[start..]) {
                Ok((image, rest)) => (Self::parse(image), rest),
                Err(error) => (Err(error), &[][..]),
            };
            images.push(image);
            section = rest;
        }
        images
    }

    /// The ELF file or PTX text, without any wrapper.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The form of the code.
    pub fn format(&self) -> Format {
        self.format
    }

    /// What the image was built for.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The ELF header's ABI version. An AMD code object's version is this plus two.
    #[doc(hidden)]
    pub fn abi_version(&self) -> u8 {
        if self.format == Format::Elf { self.bytes[8] } else { 0 }
    }

    /// The symbols that the image defines. For PTX the table is empty.
    pub fn symbols(&self) -> Result<Symbols<'a>> {
        match self.format {
            Format::Elf => elf::symbols(self.bytes),
            Format::Ptx => Ok(Symbols::default()),
        }
    }

    /// Finds the functions and variables that refer, directly or through others, to a symbol whose
    /// name `is_target` accepts. An address that code is handed at run time is not followed.
    ///
    /// `None` means that the analysis cannot tell, so any function may. That is always the answer
    /// for PTX and for CPU code.
    #[doc(hidden)]
    pub fn users(&self, is_target: impl Fn(&str) -> bool) -> Option<BTreeSet<&'a str>> {
        if self.format == Format::Ptx || self.target.machine.is_cpu() {
            return None;
        }
        references::users(self.bytes, self.target.machine, &is_target)
    }

    /// The contents of the ELF section with this name.
    pub fn section(&self, name: &str) -> Option<&'a [u8]> {
        (self.format == Format::Elf).then(|| elf::section(self.bytes, name)).flatten()
    }
}

fn damaged(why: &str) -> Error {
    error!(InvalidImage, "the device image is damaged: {why}; rebuild or reinstall the program")
}

/// `size` bytes at `offset`, if all of them exist.
fn slice(bytes: &[u8], offset: u64, size: u64) -> Option<&[u8]> {
    bytes.get(usize::try_from(offset).ok()?..)?.get(..usize::try_from(size).ok()?)
}

/// The little-endian number of `N` bytes at `offset`.
fn number<const N: usize>(bytes: &[u8], offset: usize) -> Option<u64> {
    let mut word = [0; 8];
    word[..N].copy_from_slice(bytes.get(offset..)?.first_chunk::<N>()?);
    Some(u64::from_le_bytes(word))
}
