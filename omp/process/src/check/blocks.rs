//! Works out which side of a mapping has the newer bytes. Nothing here touches a device.
//!
//! A copy of all mapped data would be too large. So a mapping is divided into *blocks*, each with a
//! hash of what the host and the device last held there. A hash tells which side has changed, and
//! comparing the two sides then tells in which bytes.
//!
//! If both sides have changed a block of which only a part is copied, nothing can tell whose bytes
//! differ. The program then gets the benefit of the doubt.

use std::ops::Range;

use offramp_core::hal::Direction;
use xxhash_rust::xxh3::xxh3_64;

use super::pattern::{Mark, WORD};

pub(super) const POINTER: usize = size_of::<u64>();

/// The host has changed the block since the two sides last agreed.
const HOST_NEWER: u8 = 1;
const DEVICE_NEWER: u8 = 2;
/// A region has been given the host's change, and that has been reported.
const REPORTED: u8 = 4;
/// The hash means nothing, because a copy was not examined.
const HOST_UNKNOWN: u8 = 8;
const DEVICE_UNKNOWN: u8 = 16;
/// The copy that is being applied has covered a part of the block.
const PARTLY_COPIED: u8 = 32;

/// What an NVIDIA GPU makes of any NaN in single precision.
const CANONICAL_NAN: u32 = 0x7fff_ffff;

#[derive(Clone, Copy)]
pub(super) struct Block {
    host: u32,
    device: u32,
    flags: u8,
}

impl Block {
    pub(super) const UNKNOWN: Self =
        Self { host: 0, device: 0, flags: HOST_UNKNOWN | DEVICE_UNKNOWN };

    fn has(self, flags: u8) -> bool {
        self.flags & flags != 0
    }
}

/// The size of the blocks of a mapping. Their records take at most 3 KiB or 3/16 of its size.
pub(super) fn block_size(size: usize) -> usize {
    let small = size.div_ceil(256).next_power_of_two().clamp(WORD, 64);
    small.max((size >> 16).next_power_of_two().min(1024))
}

fn hash(bytes: &[u8]) -> u32 {
    xxh3_64(bytes) as u32
}

/// The smallest range that has all the bytes of some kind, if there are any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Extent(Option<(usize, usize)>);

impl Extent {
    pub(super) fn add(&mut self, bytes: Option<Range<usize>>) {
        let Some(Range { start, end }) = bytes else { return };
        self.0 = Some(self.0.map_or((start, end), |old| (old.0.min(start), old.1.max(end))));
    }

    pub(super) fn get(self) -> Option<Range<usize>> {
        self.0.map(|(start, end)| start..end)
    }
}

/// What a scan has found. Offsets are from the mapping's start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Seen {
    /// The host has changed these bytes, and the device has the old ones.
    pub(super) stale: Extent,
    /// The device has changed these bytes, and the host will never get them.
    pub(super) dropped: Extent,
    /// A download replaces these changes of the host's.
    pub(super) overwritten: Extent,
    /// A download brings the mapping's own mark in these bytes.
    pub(super) unwritten: Extent,
    /// A download brings another place's mark in these bytes.
    pub(super) tainted: Extent,
    pub(super) taint: Option<Mark>,
    /// How many words of a download look as if they were computed from a mark.
    pub(super) doubtful_words: usize,
}

impl Seen {
    pub(super) fn merge(&mut self, other: Self) {
        self.stale.add(other.stale.get());
        self.dropped.add(other.dropped.get());
        self.overwritten.add(other.overwritten.get());
        self.unwritten.add(other.unwritten.get());
        self.tainted.add(other.tainted.get());
        self.taint = self.taint.or(other.taint);
        self.doubtful_words += other.doubtful_words;
    }
}

/// What holds for all of one mapping.
#[derive(Clone, Copy)]
pub(super) struct Layout<'a> {
    pub(super) size: usize,
    pub(super) block_size: usize,
    /// What the device has where nothing has been written.
    pub(super) mark: Mark,
    /// The offset and the device's value of each attached pointer, in order.
    pub(super) pointers: &'a [(usize, u64)],
}

/// Some whole blocks of a mapping, with buffers for the bytes of both sides. Every range is of
/// offsets from the mapping's start.
pub(super) struct Window<'a> {
    pub(super) layout: Layout<'a>,
    pub(super) start: usize,
    pub(super) blocks: &'a mut [Block],
    pub(super) host: &'a mut [u8],
    pub(super) device: &'a mut [u8],
    pub(super) seen: Seen,
}

impl Window<'_> {
    pub(super) fn bytes(&self) -> Range<usize> {
        self.start..self.start + self.host.len()
    }

    /// For each block that has any of `bytes`: its index, the bytes, and whether those are all.
    fn parts(
        &self,
        bytes: Range<usize>,
    ) -> impl Iterator<Item = (usize, Range<usize>, bool)> + use<> {
        let (Range { start, end }, size) = (self.bytes(), self.layout.block_size);
        let (first, last) = (bytes.start.max(start), bytes.end.min(end));
        let indices =
            if first < last { (first - start) / size..(last - start).div_ceil(size) } else { 0..0 };
        indices.map(move |index| {
            let block = start + index * size..end.min(start + (index + 1) * size);
            let part = block.start.max(first)..block.end.min(last);
            (index, part.clone(), part == block)
        })
    }

    fn local(&self, bytes: &Range<usize>) -> Range<usize> {
        bytes.start - self.start..bytes.end - self.start
    }

    /// The attached pointers that have any of `bytes`.
    fn pointers_in(&self, bytes: &Range<usize>) -> &[(usize, u64)] {
        let all = self.layout.pointers;
        let rest = &all[all.partition_point(|it| it.0 + POINTER <= bytes.start)..];
        &rest[..rest.partition_point(|it| it.0 < bytes.end)]
    }

    /// Whether the device's word with this byte is unwritten.
    fn is_marked(&self, offset: usize) -> bool {
        let first = offset - offset % WORD - self.start;
        self.layout.mark.fills(&self.device[first..self.device.len().min(first + WORD)], 0)
    }

    /// From the first to the last of `bytes` in which the sides differ. That leaves out attached
    /// pointers, and what is unwritten unless `with_unwritten`.
    fn difference(&self, bytes: Range<usize>, with_unwritten: bool) -> Option<Range<usize>> {
        let local = self.local(&bytes);
        if self.host[local.clone()] == self.device[local] {
            return None;
        }
        let differs = |&at: &usize| {
            self.host[at - self.start] != self.device[at - self.start]
                && (with_unwritten || !self.is_marked(at))
                && self.pointers_in(&(at..at + 1)).is_empty()
        };
        Some(bytes.clone().find(differs)?..bytes.clone().rfind(differs)? + 1)
    }

    /// Notes the changes in the host's buffer. Returns whether any has yet to be reported.
    pub(super) fn observe_host(&mut self) -> bool {
        let mut has_news = false;
        for (block, bytes) in self.blocks.iter_mut().zip(self.host.chunks(self.layout.block_size)) {
            let old = std::mem::replace(&mut block.host, hash(bytes));
            if old != block.host && !block.has(HOST_UNKNOWN) {
                block.flags = block.flags & !REPORTED | HOST_NEWER;
            }
            block.flags &= !HOST_UNKNOWN;
            has_news |= block.has(HOST_NEWER) && !block.has(REPORTED);
        }
        has_news
    }

    /// Notes the changes in the device's buffer.
    pub(super) fn observe_device(&mut self) {
        let chunks = self.device.chunks(self.layout.block_size);
        for (block, bytes) in self.blocks.iter_mut().zip(chunks) {
            let old = std::mem::replace(&mut block.device, hash(bytes));
            if old != block.device && !block.has(DEVICE_UNKNOWN) {
                block.flags |= DEVICE_NEWER;
            }
            block.flags &= !DEVICE_UNKNOWN;
        }
    }

    /// Takes the device's side to be unwritten, as that of a new mapping is.
    pub(super) fn start_unwritten(&mut self) {
        self.layout.mark.fill(self.device, 0);
        let mut chunks = self.device.chunks(self.layout.block_size);
        let [first, last] = [chunks.next(), chunks.next_back()].map(|it| it.map(hash));
        for block in self.blocks.iter_mut() {
            (block.device, block.flags) = (first.unwrap_or_default(), HOST_UNKNOWN);
        }
        if let (Some(block), Some(last)) = (self.blocks.last_mut(), last) {
            block.device = last;
        }
    }

    /// Starts on a `declare target` variable. The device still has the initial value, so the host
    /// has changed whatever differs. The exception is a word that `is_address` on the host, since
    /// the linker gives each side its own.
    pub(super) fn start_variable(&mut self, is_address: &dyn Fn(u64) -> bool) {
        self.observe_host();
        self.observe_device();
        let pairs = self.host.as_chunks::<POINTER>().0.iter().zip(self.device.as_chunks_mut().0);
        for (host, device) in pairs {
            if host != device && *device != [0; POINTER] && is_address(u64::from_ne_bytes(*host)) {
                *device = *host;
            }
        }
        for (index, part, _) in self.parts(self.bytes()) {
            self.blocks[index].flags = self.difference(part, true).map_or(0, |_| HOST_NEWER);
        }
    }

    /// Finds the host's unreported changes among `bytes`. `has_moved` gets the host's and the
    /// device's value of an attached pointer, and says whether they now mean different data.
    pub(super) fn find_stale(
        &mut self,
        bytes: Range<usize>,
        with_unwritten: bool,
        has_moved: &dyn Fn(u64, u64) -> bool,
    ) {
        for (index, part, is_whole) in self.parts(bytes) {
            let block = self.blocks[index];
            if !block.has(HOST_NEWER) || block.has(REPORTED) || !is_whole && block.has(DEVICE_NEWER)
            {
                continue;
            }
            let moved = self.pointers_in(&part).iter().find(|&&(at, value)| {
                let host = at.checked_sub(self.start).and_then(|at| self.host[at..].first_chunk());
                host.is_some_and(|&host| has_moved(u64::from_ne_bytes(host), value))
            });
            let moved = moved.map(|&(at, _)| at..at + POINTER);
            let found = self.difference(part, with_unwritten).or(moved);
            if found.is_some() {
                self.blocks[index].flags |= REPORTED;
            } else if is_whole {
                self.blocks[index].flags &= !HOST_NEWER;
            }
            self.seen.stale.add(found);
        }
    }

    /// Finds the device's changes that the host lacks.
    pub(super) fn find_dropped(&mut self) {
        for (index, part, _) in self.parts(self.bytes()) {
            if self.blocks[index].has(DEVICE_NEWER) {
                let found = self.difference(part, false);
                self.seen.dropped.add(found);
            }
        }
    }

    /// Finds the changes that a copy of `ranges` will destroy, and brings the blocks to the state
    /// after that copy. Both sides must have been observed.
    pub(super) fn copy(&mut self, direction: Direction, ranges: &[Range<usize>]) {
        let is_upload = direction == Direction::Upload;
        let (source, target) =
            if is_upload { (HOST_NEWER, DEVICE_NEWER) } else { (DEVICE_NEWER, HOST_NEWER) };
        for range in ranges {
            for (index, part, is_whole) in self.parts(range.clone()) {
                let block = self.blocks[index];
                // If a region has run since the host's change, its results are the newer.
                let is_superseded = !is_upload && block.has(REPORTED);
                if block.has(target) && !(block.has(source) && (!is_whole || is_superseded)) {
                    let lost = self.difference(part.clone(), false);
                    if is_upload { &mut self.seen.dropped } else { &mut self.seen.overwritten }
                        .add(lost);
                }
                if is_whole && self.pointers_in(&part).is_empty() {
                    let hash = if is_upload { block.host } else { block.device };
                    self.blocks[index] = Block { host: hash, device: hash, flags: 0 };
                } else {
                    self.copy_bytes(is_upload, part);
                    self.blocks[index].flags |= PARTLY_COPIED;
                }
            }
        }
        for (index, part, _) in self.parts(self.bytes()) {
            let Block { flags, .. } = self.blocks[index];
            if flags & PARTLY_COPIED != 0 {
                let local = self.local(&part);
                let flags = match self.difference(part, false) {
                    None => 0,
                    Some(_) if flags & target != 0 => flags & !(source | PARTLY_COPIED),
                    Some(_) => flags & !PARTLY_COPIED,
                };
                let (host, device) = (hash(&self.host[local.clone()]), hash(&self.device[local]));
                self.blocks[index] = Block { host, device, flags };
            }
        }
    }

    /// Does to the buffers what the copy does to the two sides.
    fn copy_bytes(&mut self, is_upload: bool, bytes: Range<usize>) {
        for offset in bytes {
            let at = offset - self.start;
            match (self.pointers_in(&(offset..offset + 1)).first().copied(), is_upload) {
                (None, true) => self.device[at] = self.host[at],
                (None, false) => self.host[at] = self.device[at],
                (Some((start, value)), true) => {
                    self.device[at] = value.to_ne_bytes()[offset - start]
                }
                (Some(_), false) => {}
            }
        }
    }

    /// Looks for marks in the `bytes` of a download, before it is [applied](Self::copy).
    pub(super) fn find_marks(
        &mut self,
        bytes: Range<usize>,
        is_known: &dyn Fn(Mark) -> bool,
        is_nvidia: bool,
    ) {
        /// In more words than this, one alone may equal a mark by chance.
        const FEW_WORDS: usize = 16 << 10;
        let Range { start, end } = self.bytes();
        let Layout { size, block_size, mark: own, .. } = self.layout;
        let (first, last) = (bytes.start.max(start), bytes.end.min(end));
        if first >= last {
            return;
        }
        if last - first < WORD && self.is_marked(first) {
            self.seen.unwritten.add(Some(first..last));
        }
        let words = self.device.as_chunks::<WORD>().0;
        let word = |index: usize| words.get(index).map(|&it| u32::from_ne_bytes(it));
        let is_doubtful = |word: u32| Mark::is_near(word) | (is_nvidia & (word == CANONICAL_NAN));
        let indices = (first - start).div_ceil(WORD)..(last - start) / WORD;
        for run in indices.clone().step_by(64).map(|it| it..indices.end.min(it + 64)) {
            // With no early exit, the compiler can test several words at once.
            if !words[run.clone()]
                .iter()
                .fold(false, |any, &it| any | is_doubtful(u32::from_ne_bytes(it)))
            {
                continue;
            }
            for index in run {
                let Some(mark) = word(index).filter(|&it| is_doubtful(it)).map(Mark::of) else {
                    continue;
                };
                let at = index * WORD;
                let place = Some(start + at..start + at + WORD);
                let is_sure =
                    size <= FEW_WORDS * WORD || word(index ^ 1).map(Mark::of) == Some(mark);
                if is_sure && mark == own {
                    self.seen.unwritten.add(place);
                } else if is_sure
                    && self.blocks[at / block_size].has(DEVICE_NEWER)
                    && is_known(mark)
                {
                    self.seen.tainted.add(place);
                    self.seen.taint = self.seen.taint.or(Some(mark));
                } else {
                    self.seen.doubtful_words += 1;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Direction::{Download, Upload};

    /// Both sides of a mapping whose blocks have 16 bytes.
    struct Pair {
        host: Vec<u8>,
        device: Vec<u8>,
        blocks: Vec<Block>,
        pointers: Vec<(usize, u64)>,
    }

    impl Pair {
        fn allocated() -> Self {
            let mut pair = Self {
                host: vec![1; 60],
                device: vec![0; 60],
                blocks: vec![Block::UNKNOWN; 4],
                pointers: Vec::new(),
            };
            Mark::SHARED.fill(&mut pair.device, 0);
            pair.look(|_| {});
            pair
        }

        fn sent() -> Self {
            let mut pair = Self::allocated();
            assert_eq!(pair.copy(Upload, 0..60), Seen::default());
            pair
        }

        fn look(&mut self, work: impl FnOnce(&mut Window<'_>)) -> Seen {
            let (mut host, mut device) = (self.host.clone(), self.device.clone());
            let layout =
                Layout { size: 60, block_size: 16, mark: Mark::SHARED, pointers: &self.pointers };
            let (host, device, blocks) = (&mut *host, &mut *device, &mut *self.blocks);
            let mut window =
                Window { layout, start: 0, blocks, host, device, seen: Seen::default() };
            window.observe_host();
            window.observe_device();
            work(&mut window);
            window.seen
        }

        fn copy(&mut self, direction: Direction, bytes: Range<usize>) -> Seen {
            let seen = self.look(|window| {
                if direction == Download {
                    window.find_marks(bytes.clone(), &|_| false, false);
                }
                window.copy(direction, std::slice::from_ref(&bytes));
            });
            for at in bytes {
                match (self.pointers.iter().find(|it| (it.0..it.0 + 8).contains(&at)), direction) {
                    (None, Upload) => self.device[at] = self.host[at],
                    (None, _) => self.host[at] = self.device[at],
                    (Some(&(start, value)), Upload) => {
                        self.device[at] = value.to_ne_bytes()[at - start]
                    }
                    _ => {}
                }
            }
            seen
        }

        fn stale(&mut self) -> Option<Range<usize>> {
            self.look(|it| it.find_stale(0..60, true, &|host, _| host == 0)).stale.get()
        }

        fn dropped(&mut self) -> Option<Range<usize>> {
            self.look(|window| window.find_dropped()).dropped.get()
        }
    }

    #[test]
    fn records_stay_within_their_share() {
        for size in (0..40).flat_map(|power| [1usize << power, (1 << power) + 1, 3 << power]) {
            let bytes = size.div_ceil(block_size(size)) * size_of::<Block>();
            assert!(bytes <= (3 << 10).max(size * 3 / 16 + size_of::<Block>()), "{size}");
        }
    }

    #[test]
    fn each_change_is_blamed_on_its_side_and_reported_once() {
        let mut pair = Pair::sent();
        pair.host[5] = 2;
        pair.device[40..58].fill(3);
        assert_eq!((pair.stale(), pair.stale(), pair.dropped()), (Some(5..6), None, Some(40..58)));
        pair.host[6] = 2;
        assert_eq!(pair.stale(), Some(5..7));
    }

    #[test]
    fn a_change_that_is_undone_or_made_on_both_sides_is_no_finding() {
        let mut pair = Pair::sent();
        pair.host[5] = 2;
        pair.look(|_| {});
        (pair.host[5], pair.host[20], pair.device[20]) = (1, 9, 9);
        assert_eq!((pair.stale(), pair.dropped()), (None, None));
    }

    #[test]
    fn a_copy_of_part_of_a_block_leaves_the_rest_of_its_change() {
        let mut pair = Pair::sent();
        pair.host[0..12].fill(2);
        pair.device[32..44].fill(3);
        assert_eq!([pair.copy(Upload, 0..8), pair.copy(Download, 32..40)], [Seen::default(); 2]);
        assert_eq!((pair.stale(), pair.dropped()), (Some(8..12), Some(40..44)));
    }

    #[test]
    fn a_halo_may_share_a_block_with_results() {
        let mut pair = Pair::sent();
        for step in 2..5 {
            pair.device[4..56].fill(step);
            assert_eq!(pair.copy(Download, 52..56), Seen::default());
            pair.host[0..4].fill(step);
            assert_eq!((pair.copy(Upload, 0..4), pair.stale()), (Seen::default(), None));
        }
        assert_eq!((pair.copy(Download, 0..60), pair.dropped()), (Seen::default(), None));
    }

    #[test]
    fn a_copy_finds_the_changes_that_it_destroys() {
        let mut pair = Pair::sent();
        pair.host[3] = 2;
        assert_eq!(pair.copy(Download, 0..60).overwritten.get(), Some(3..4));
        pair.device[59] = 2;
        assert_eq!(pair.copy(Upload, 0..60).dropped.get(), Some(59..60));
    }

    #[test]
    fn unwritten_bytes_are_no_results() {
        let mut pair = Pair::allocated();
        pair.device[0..20].fill(3);
        assert_eq!(pair.dropped(), Some(0..20));
        assert_eq!(pair.copy(Download, 0..60).unwritten.get(), Some(20..60));
    }

    #[test]
    fn an_attached_pointer_differs_only_when_it_moves() {
        let mut pair = Pair::sent();
        pair.pointers.push((8, 0x7000));
        pair.copy(Upload, 8..16);
        (pair.host[0], pair.device[0]) = (4, 4);
        assert_eq!((pair.stale(), pair.dropped()), (None, None));
        pair.host[8..16].fill(0);
        assert_eq!(pair.stale(), Some(8..16));
    }

    #[test]
    fn a_variable_may_hold_each_sides_own_addresses() {
        let mut pair = Pair::sent();
        (pair.host[0], pair.host[33]) = (0xaa, 5);
        pair.look(|window| window.start_variable(&|word| word as u8 == 0xaa));
        assert_eq!(pair.stale(), Some(33..34));
    }
}
