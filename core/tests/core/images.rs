//! The image reader, on sound and damaged input.

use offramp_core::ErrorKind;
use offramp_core::image::{Format, Image, SymbolKind};
use offramp_testing_support::fuzz::{Random, fuzz};

const PTX: &[u8] = b"// .target sm_50\n.version 7.0\n.target sm_80, debug\n.address_size 64\n";

/// Little-endian numbers, each of the width beside it.
fn record(fields: &[(u64, usize)]) -> Vec<u8> {
    fields.iter().flat_map(|&(value, width)| value.to_le_bytes().into_iter().take(width)).collect()
}

/// A gfx90a code object with one segment, a function `f` and a variable `v` that starts as zeros.
fn elf() -> Vec<u8> {
    const BODY: u64 = 64 + 56;
    let symbol = |name, kind, section, value, size| {
        record(&[(name, 4), (kind, 2), (section, 2), (value, 8), (size, 8)])
    };
    let symbols = [vec![0; 24], symbol(7, 0x12, 1, 0x1002, 4), symbol(9, 0x11, 4, 0x2000, 64)];
    // Name, type, address and contents. Names are all in section 2.
    let sections = [
        (0, 0, 0, vec![]),
        (1, 1, 0x1000, b"..code..".to_vec()),
        (0, 3, 0, b"\0.text\0f\0v\0".to_vec()),
        (0, 11, 0, symbols.concat()),
        (0, 8, 0x2000, vec![]),
    ];
    let mut body = Vec::new();
    let mut headers = Vec::new();
    for (name, kind, address, bytes) in sections {
        let offset = BODY + body.len() as u64;
        let size = bytes.len() as u64;
        headers.extend(record(&[(name, 4), (kind, 4), (0, 8), (address, 8), (offset, 8)]));
        headers.extend(record(&[(size, 8), (2, 8), (1, 8), (0, 8)]));
        body.extend(bytes);
    }
    let table = BODY + body.len() as u64;
    [
        b"\x7fELF\x02\x01\x01\x40\x03\0\0\0\0\0\0\0".to_vec(),
        record(&[(3, 2), (224, 2), (1, 4), (0, 8), (64, 8), (table, 8), (0x53f, 4)]),
        record(&[(64, 2), (56, 2), (1, 2), (64, 2), (5, 2), (2, 2)]),
        record(&[(1, 4), (5, 4), (BODY, 8), (0x1000, 8), (0x1000, 8), (8, 8), (8, 8), (1, 8)]),
        body,
        headers,
    ]
    .concat()
}

/// `image` inside clang's offload wrapper.
fn wrapped(image: &[u8]) -> Vec<u8> {
    let size = image.len() as u64;
    let header = record(&[(0xad10_ff10, 4), (1, 4), (72 + size, 8), (32, 8), (40, 8)]);
    [&header, &record(&[(0, 8), (0, 8), (0, 8), (72, 8), (size, 8)]), image].concat()
}

#[test]
fn an_image_reads_the_same_at_any_alignment() {
    for bytes in [elf(), wrapped(&elf())] {
        for shift in 0..16 {
            let shifted = [&vec![0; shift], &bytes[..]].concat();
            let image = Image::parse(&shifted[shift..]).unwrap();
            assert_eq!((image.target().to_string(), image.abi_version()), ("gfx90a".into(), 3));
            assert_eq!((image.bytes(), image.section(".text")), (&*elf(), Some(&b"..code.."[..])));
            let symbols = image.symbols().unwrap();
            let found: Vec<_> = symbols.iter().map(|s| (s.name, s.kind, s.size, s.bytes)).collect();
            let code = Some(&b"code"[..]);
            let expected =
                [("f", SymbolKind::Function, 4, code), ("v", SymbolKind::Data, 64, None)];
            assert_eq!(found, expected);
        }
    }
}

#[test]
fn every_truncation_is_called_damage() {
    for bytes in [elf(), wrapped(&elf()), wrapped(PTX)] {
        for length in 0..bytes.len() {
            let error = Image::parse(&bytes[..length]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidImage, "{length} bytes");
        }
    }
}

#[test]
fn a_section_gives_each_image_and_ends_at_damage() {
    let section = [&wrapped(&elf())[..], &[0; 5], &wrapped(PTX), b"junk"].concat();
    let images = Image::parse_section(&section);
    let formats: Vec<_> = images.iter().map(|it| it.as_ref().ok().map(Image::format)).collect();
    assert_eq!(formats, [Some(Format::Elf), Some(Format::Ptx), None]);
    assert_eq!(images[1].as_ref().unwrap().target().processor, "sm_80");
}

#[test]
fn bitcode_is_refused_with_the_remedy() {
    let error = Image::parse(&wrapped(b"BC\xc0\xde....")).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unsupported && error.to_string().contains("-fopenmp-target-jit")
    );
}

fn mutate(bytes: &mut Vec<u8>, random: &mut Random) {
    let at = random.below(bytes.len());
    let length = bytes.len() as u64;
    match random.below(10) {
        0 => bytes.truncate(at + 1),
        1 => bytes.insert(at, random.word() as u8),
        2..5 => bytes[at] ^= 1 << random.below(8),
        _ => {
            let edges = [0, 1, length, length - 1, 1 << 31, 1 << 63, u64::MAX, u64::MAX - length];
            let value = random.pick(&edges).to_le_bytes();
            bytes[at..].iter_mut().zip(&value[..1 << random.below(4)]).for_each(|(a, b)| *a = *b);
        }
    }
}

#[test]
fn fuzz_images() {
    let corpus = [elf(), wrapped(&elf()), PTX.to_vec(), [wrapped(PTX), wrapped(&elf())].concat()];
    let device = Image::parse(PTX).unwrap().target().clone();
    fuzz(20_000, |random| {
        let mut bytes = random.pick(&corpus).clone();
        (0..=random.below(4)).for_each(|_| mutate(&mut bytes, random));
        let whole = bytes.as_ptr_range();
        let inside =
            |part: &[u8]| whole.start <= part.as_ptr() && part.as_ptr_range().end <= whole.end;
        for image in
            Image::parse_section(&bytes).into_iter().chain([Image::parse(&bytes)]).flatten()
        {
            assert!(inside(image.bytes()) && image.section(".text").is_none_or(inside));
            assert!(!device.runs(image.target()) || device.machine == image.target().machine);
            for symbol in image.symbols().unwrap_or_default().iter() {
                assert!(symbol.bytes.is_none_or(|it| inside(it) && it.len() as u64 == symbol.size));
            }
        }
    });
}
