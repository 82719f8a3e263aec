//! Gives a shared library a SONAME of any length.
//!
//! The string table has no room for a longer name. So the copy gets one more segment, which holds
//! new program headers and a string table with the name at its end. Nothing else moves.

/// The offsets of fields in the ELF header.
const HEADERS_OFFSET: usize = 32;
const SECTIONS_OFFSET: usize = 40;
const HEADER_COUNT: usize = 56;
const SECTION_COUNT: usize = 60;

/// The size of a section's header, and the offsets of its fields.
const SECTION_HEADER_SIZE: usize = 64;
const SECTION_ADDRESS: usize = 16;
const SECTION_OFFSET: usize = 24;
const SECTION_SIZE: usize = 32;

const DYNAMIC_ENTRY_SIZE: usize = 16;
const DT_STRTAB: u64 = 5;
const DT_STRSZ: u64 = 10;
const DT_SONAME: u64 = 14;

/// A program header.
#[derive(Clone, Copy)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    file_size: usize,
    memory_size: usize,
    alignment: usize,
}

fn word(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(usize::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn count(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

impl Segment {
    const SIZE: usize = 56;

    fn read(header: &[u8]) -> Option<Self> {
        let kind_and_flags = word(header, 0)?;
        Some(Self {
            kind: kind_and_flags as u32,
            flags: (kind_and_flags >> 32) as u32,
            offset: word(header, 8)?,
            address: word(header, 16)?,
            file_size: word(header, 32)?,
            memory_size: word(header, 40)?,
            alignment: word(header, 48)?,
        })
    }

    fn write(self, file: &mut Vec<u8>) {
        let Self { kind, flags, offset, address, file_size, memory_size, alignment } = self;
        file.extend([kind, flags].into_iter().flat_map(u32::to_le_bytes));
        let words = [offset, address, address, file_size, memory_size, alignment];
        file.extend(words.into_iter().flat_map(usize::to_le_bytes));
    }
}

/// A copy of `library` with the SONAME `soname`, or `None` if it is not a 64-bit library that has
/// one.
pub(crate) fn with_soname(library: &[u8], soname: &str) -> Option<Vec<u8>> {
    library.starts_with(b"\x7fELF\x02\x01").then_some(())?;
    let header_count = count(library, HEADER_COUNT)?;
    let headers = library.get(word(library, HEADERS_OFFSET)?..)?.chunks(Segment::SIZE);
    let segments: Vec<_> =
        headers.take(header_count.into()).map(Segment::read).collect::<Option<_>>()?;
    let loaded = || segments.iter().filter(|it| it.kind == libc::PT_LOAD);

    let dynamic = segments.iter().find(|it| it.kind == libc::PT_DYNAMIC)?;
    let place_of = |tag: u64| {
        let mut entries =
            (dynamic.offset..dynamic.offset + dynamic.file_size).step_by(DYNAMIC_ENTRY_SIZE);
        entries.find(|&entry| word(library, entry) == Some(tag as usize)).map(|entry| entry + 8)
    };
    let table = word(library, place_of(DT_STRTAB)?)?;
    let home = loaded().find(|it| (it.address..it.address + it.file_size).contains(&table))?;
    let strings = library.get(table - home.address + home.offset..)?;
    let strings = strings.get(..word(library, place_of(DT_STRSZ)?)?)?;
    // The loader ignores sections, but a debugger finds the string table through its section.
    let sections = (word(library, SECTIONS_OFFSET)?..).step_by(SECTION_HEADER_SIZE);
    let section = sections
        .take(count(library, SECTION_COUNT)?.into())
        .find(|section| word(library, section + SECTION_ADDRESS) == Some(table))?;

    // The linker aligned the segments for the largest page size that the library may meet.
    let alignment = loaded().map(|it| it.alignment).max()?;
    let end = loaded().map(|it| it.address + it.memory_size).max()?;
    let headers_size = (segments.len() + 1) * Segment::SIZE;
    let strings_size = strings.len() + soname.len() + 1;
    let added = Segment {
        kind: libc::PT_LOAD,
        flags: libc::PF_R,
        offset: library.len().checked_next_multiple_of(alignment)?,
        address: end.checked_next_multiple_of(alignment)?,
        file_size: headers_size + strings_size,
        memory_size: headers_size + strings_size,
        alignment,
    };

    let mut copy = library.to_vec();
    copy.resize(added.offset, 0);
    for mut segment in segments.iter().copied().chain([added]) {
        if segment.kind == libc::PT_PHDR {
            (segment.offset, segment.address) = (added.offset, added.address);
            (segment.file_size, segment.memory_size) = (headers_size, headers_size);
        }
        segment.write(&mut copy);
    }
    copy.extend([strings, soname.as_bytes(), b"\0"].concat());
    copy[HEADER_COUNT..][..2].copy_from_slice(&header_count.checked_add(1)?.to_le_bytes());
    for (place, value) in [
        (HEADERS_OFFSET, added.offset),
        (place_of(DT_STRTAB)?, added.address + headers_size),
        (place_of(DT_STRSZ)?, strings_size),
        (place_of(DT_SONAME)?, strings.len()),
        (section + SECTION_ADDRESS, added.address + headers_size),
        (section + SECTION_OFFSET, added.offset + headers_size),
        (section + SECTION_SIZE, strings_size),
    ] {
        copy[place..][..8].copy_from_slice(&value.to_le_bytes());
    }
    Some(copy)
}

#[cfg(test)]
mod tests {
    use std::{env, fs, process::Command};

    use super::*;

    #[test]
    fn the_loader_and_binutils_see_the_new_name_in_a_library_that_rustc_linked() {
        const NAME: &str = "libomptarget.so.22.1-rust-1.99.0-nightly";
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("library.so");
        let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
        rustc.args([
            "--crate-type=cdylib",
            "-Clink-arg=-Wl,-soname,a",
            "--crate-name=a",
            "/dev/null",
        ]);
        assert!(rustc.arg("-o").arg(&file).status().unwrap().success());
        let library = fs::read(&file).unwrap();
        assert_eq!(with_soname(&library[..library.len() / 2], NAME), None);
        fs::write(&file, with_soname(&library, NAME).unwrap()).unwrap();

        let listing = Command::new("readelf").arg("--dynamic").arg(&file).output().unwrap();
        assert!(String::from_utf8_lossy(&listing.stdout).contains(NAME), "{listing:?}");
        // No file has the name, so the loader complains unless the first library answers to it.
        let preloads = format!("{} {NAME}", file.display());
        let run = Command::new("true").env("LD_PRELOAD", preloads).output().unwrap();
        assert!(run.status.success() && run.stderr.is_empty(), "{run:?}");
    }
}
