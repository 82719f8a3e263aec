//! The marks that the checker writes where no data is: in guards, and in what was never sent.
//!
//! A mark is one 4-byte word, repeated. It is a NaN as a `float` and as a `double`, and arithmetic
//! usually passes a NaN's low bits on. Those bits say where the mark was written, so a result that
//! has them shows what the kernel read.

use std::collections::BTreeMap;

use super::finding::{Origin, Side};

pub(super) const WORD: usize = 4;
const HIGH_HALF: u32 = 0x7ffa;
/// After this many marks, all further places share one.
const MOST_MARKS: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Mark(u32);

impl Mark {
    pub(super) const SHARED: Self = Self(HIGH_HALF << 16 | 0x5ac3);

    /// The mark that `word` would be. A NaN's sign may change on the way, and so is ignored.
    pub(super) fn of(word: u32) -> Self {
        Self(word & 0x7fff_ffff)
    }

    /// Whether `word` is a mark, or an integer that is not far from one.
    pub(super) fn is_near(word: u32) -> bool {
        (word >> 16 & 0x7fff).wrapping_sub(HIGH_HALF - 1) <= 2
    }

    /// The mark's byte at this offset from a mapping's start.
    pub(super) fn byte(self, offset: usize) -> u8 {
        self.0.to_ne_bytes()[offset % WORD]
    }

    /// Fills `bytes`, which begin at `offset` from a mapping's start.
    pub(super) fn fill(self, bytes: &mut [u8], offset: usize) {
        let word = self.word_at(offset);
        let (words, rest) = bytes.as_chunks_mut();
        words.fill(word);
        rest.copy_from_slice(&word[..rest.len()]);
    }

    /// Whether `bytes`, which begin at `offset`, are as [`fill`](Self::fill) left them.
    pub(super) fn fills(self, bytes: &[u8], offset: usize) -> bool {
        let word = self.word_at(offset);
        let (words, rest) = bytes.as_chunks();
        words.iter().all(|it| *it == word) && word.starts_with(rest)
    }

    fn word_at(self, offset: usize) -> [u8; WORD] {
        [0, 1, 2, 3].map(|index| self.byte(offset.wrapping_add(index)))
    }
}

/// The marks that have been given out. Mappings that the same clause makes share theirs.
#[derive(Default)]
pub(super) struct Marks {
    given: BTreeMap<(Origin, Side), Mark>,
    meanings: BTreeMap<Mark, (Origin, Side)>,
    last: u16,
}

impl Marks {
    pub(super) fn get(&mut self, origin: Origin, side: Side) -> Mark {
        let key = (Origin { size: 0, ..origin }, side);
        if self.given.len() >= MOST_MARKS {
            return self.given.get(&key).copied().unwrap_or(Mark::SHARED);
        }
        *self.given.entry(key).or_insert_with(|| {
            // The step keeps marks far apart, so that a small sum does not turn one into another. A
            // byte that programs often write would hide that write.
            let mark = loop {
                self.last = self.last.wrapping_add(0x9e37);
                let mark = Mark(HIGH_HALF << 16 | u32::from(self.last));
                let is_rare = self.last.to_ne_bytes().iter().all(|it| (0x81..0xf0).contains(it));
                if is_rare {
                    break mark;
                }
            };
            self.meanings.insert(mark, (origin, side));
            mark
        })
    }

    pub(super) fn meaning(&self, mark: Mark) -> Option<(Origin, Side)> {
        self.meanings.get(&mark).copied()
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn a_mark_survives_arithmetic_in_both_precisions() {
        let Mark(word) = Marks::default().get(Origin::default(), Side::After);
        let single = -(black_box(f32::from_bits(word)) * 2.0 + 1.0);
        let double = black_box(f64::from_bits(u64::from(word) * 0x1_0000_0001)) * 2.0 + 1.0;
        let halves = [single.to_bits(), double.to_bits() as u32, (double.to_bits() >> 32) as u32];
        assert_eq!(halves.map(Mark::of), [Mark(word); 3]);
    }

    #[test]
    fn a_fill_keeps_its_phase_and_any_change_shows() {
        let mut bytes = [0; 11];
        Mark::SHARED.fill(&mut bytes, 0);
        assert!(Mark::SHARED.fills(&bytes[3..], 3) && !Mark::SHARED.fills(&bytes[3..], 0));
        bytes[10] = 0;
        assert!(!Mark::SHARED.fills(&bytes, 0));
    }

    #[test]
    fn marks_differ_until_they_run_out() {
        let mut marks = Marks::default();
        let origin = |line| {
            let mut origin = Origin::default();
            origin.at.line = line;
            origin
        };
        let given = Vec::from_iter((0..9000).map(|line| marks.get(origin(line), Side::Inside)));
        let is_own =
            |line: u32| marks.meaning(given[line as usize]).is_some_and(|it| it.0.at.line == line);
        assert!((0..MOST_MARKS as u32).all(is_own));
        assert_eq!((given[8999], marks.meaning(Mark::SHARED)), (Mark::SHARED, None));
    }
}
