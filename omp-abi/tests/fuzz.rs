//! Tables of entries under random damage.

use offramp_core::ErrorKind;
use offramp_omp_abi::{EntryLayout, decode_entries};
use offramp_testing_support::fuzz::{Random, fuzz};

/// The address, the name's address and the size.
type Fields = [u64; 3];

fn record(layout: EntryLayout, [address, name, size]: Fields, flags: u64) -> Vec<u8> {
    const VERSION_1_OF_OPENMP: u64 = 0x1_0001;
    let words = match layout {
        EntryLayout::Plain => vec![address, name, size, flags],
        _ => vec![0, flags << 32 | VERSION_1_OF_OPENMP, address, name, size, 0, 0],
    };
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

fn damage(table: &mut Vec<u8>, random: &mut Random) {
    const EDGES: [u64; 7] = [0, 1, 0x10, 1 << 31, i64::MAX as u64, 1 << 63, u64::MAX];
    let at = random.below(table.len());
    match random.below(8) {
        0 => table.truncate(at + 1),
        1 => table.insert(at, random.word() as u8),
        2..5 => table[at] ^= 1 << random.below(8),
        _ => {
            let edge = random.pick(&EDGES).to_le_bytes();
            table[at & !3..].iter_mut().zip(edge).for_each(|(old, new)| *old = new);
        }
    }
}

/// A sound table reads back as written. A damaged one is refused, or gives only possible entries.
#[test]
fn fuzz_entry_tables() {
    let name_at = |address: u64| (address != 0).then(|| address.to_string());
    fuzz(20_000, |random| {
        let layout = *random.pick(&[EntryLayout::Plain, EntryLayout::Versioned]);
        let written: Vec<Fields> = (0..=random.below(5))
            .map(|_| [1 + (random.word() >> 17), 1 + (random.word() >> 17), random.word() % 3 * 8])
            .collect();
        let flagged = |fields: &Fields| record(layout, *fields, *random.pick(&[0, 1, 2, 4, 8]));
        let mut table: Vec<u8> = written.iter().flat_map(flagged).collect();
        let (entries, requirements) = decode_entries(&table, name_at).unwrap();
        let read =
            entries.iter().map(|it| [it.host as u64, it.name.parse().unwrap(), it.size as u64]);
        assert!(read.eq(written) && requirements.is_empty());

        (0..=random.below(4)).for_each(|_| damage(&mut table, random));
        match decode_entries(&table, name_at) {
            Ok((entries, _)) => {
                assert!(entries.len() * EntryLayout::of(&table).size() <= table.len());
                assert!(entries.iter().all(|it| it.host + it.size <= isize::MAX as usize));
            }
            Err(error) => {
                assert!(matches!(error.kind(), ErrorKind::InvalidImage | ErrorKind::Unsupported));
            }
        }
    });
}
