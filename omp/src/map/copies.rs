//! The bytes that a construct moves in one direction, gathered into as few pieces as possible.

use alloc::vec::Vec;

use offramp_core::Result;
use offramp_core::hal::{Address, Direction};
use offramp_core::stream::Piece;

use super::table::TableEntry;
use super::{NONE, POINTER_SIZE, Table};
use crate::host_memory::{BufferedDownload, HostSide};
use crate::observe::Range;

/// Bytes to copy, within one mapping or private copy.
#[derive(Clone, Copy)]
struct Span {
    range: Range,
    /// The block in which everything that is not copied is spare, if there is one.
    joinable_block: u32,
    source: Source,
    /// False for a pointer that is only being attached.
    is_data: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    /// Host bytes with no pointer to mind.
    Plain,
    /// Host bytes around pointers that the table has attached.
    Attached,
    /// Host bytes around the pointers in `private_pointers`.
    Private,
    /// A word that the host does not have.
    Word(u64),
}

/// A word that is uploaded in place of host bytes, from byte `skip` on.
struct Patch {
    piece: usize,
    word: u64,
    skip: usize,
}

impl BufferedDownload {
    /// A download of what has changed since `sent`, around the `attached` pointers.
    pub(super) fn changes(
        range: Range,
        sent: &[u8],
        attached: impl Iterator<Item = (usize, Address)>,
    ) -> Self {
        let offset = |host: usize| host.saturating_sub(range.host).min(range.size);
        let kept =
            attached.map(|(pointer, _)| offset(pointer)..offset(pointer + POINTER_SIZE)).collect();
        Self { range, sent: Some(sent.into()), kept }
    }
}

#[derive(Default)]
pub(crate) struct Copies {
    spans: Vec<Span>,
    pub(crate) buffered: Vec<BufferedDownload>,
    /// The device's value of each pointer in a private copy, by the pointer's host address.
    pub(super) private_pointers: Vec<(usize, Address)>,
    patches: Vec<Patch>,
    /// Valid until the plan changes, since some point into `patches`.
    pub(crate) pieces: Vec<Piece>,
    /// Pieces that the host has already, from the read-ahead of a region's results.
    pub(crate) read_ahead: Vec<Piece>,
    /// The program's data among them, if somebody is watching.
    pub(crate) ranges: Vec<Range>,
}

impl Copies {
    pub(super) fn clear(&mut self) {
        self.spans.clear();
        self.buffered.clear();
        self.private_pointers.clear();
        self.patches.clear();
        self.pieces.clear();
        self.read_ahead.clear();
        self.ranges.clear();
    }

    /// Adds the part of `range` that lies in a visited entry. `may_join` says that the rest of
    /// the entry's block may be copied along with it.
    pub(super) fn add(
        &mut self,
        entry: &mut TableEntry,
        range: Range,
        may_join: bool,
        is_data: bool,
    ) {
        let begin = range.host.max(entry.begin);
        let end = range.host.saturating_add(range.size).min(entry.end);
        if begin >= end {
            return;
        }
        // The elements of a mapped array come one by one, each touching the one before.
        if let Some(last) = self.spans.get_mut(entry.last_copy as usize)
            && entry.contains(last.range.host, last.range.host)
            && (last.range.host..=last.range.host + last.range.size).contains(&begin)
        {
            last.range.size = last.range.size.max(end - last.range.host);
            last.is_data |= is_data;
            return;
        }
        entry.last_copy = self.spans.len() as u32;
        self.spans.push(Span {
            range: Range {
                host: begin,
                device: entry.translate(begin),
                size: end - begin,
                ..range
            },
            joinable_block: if may_join { entry.block } else { NONE },
            source: if entry.has_attachments { Source::Attached } else { Source::Plain },
            is_data,
        });
    }

    pub(super) fn add_private(&mut self, range: Range, block: u32) {
        self.spans.push(Span {
            range,
            joinable_block: block,
            source: Source::Private,
            is_data: true,
        });
    }

    pub(super) fn add_word(&mut self, device: Address, word: u64, block: u32) {
        let range = Range::unnamed(0, device, POINTER_SIZE);
        self.spans.push(Span {
            range,
            joinable_block: block,
            source: Source::Word(word),
            is_data: false,
        });
    }

    /// Asks `classify` about each range of the program's data. Read-only ones are compared with the
    /// host's bytes in place of being copied over them.
    pub(crate) fn check(
        &mut self,
        mut classify: impl FnMut(&Range) -> Result<HostSide>,
    ) -> Result<()> {
        for &Span { range, .. } in self.spans.iter().filter(|span| span.is_data) {
            let device = range.device..range.device + range.size as u64;
            match classify(&range)? {
                HostSide::Usable => continue,
                HostSide::ReadOnly => {}
                HostSide::OnDevice => {
                    // The host cannot deliver what it has read ahead, so the stream copies it.
                    let read_ahead =
                        self.read_ahead.extract_if(.., |it| device.contains(&it.device));
                    self.pieces
                        .extend(read_ahead.map(|it| Piece::new(it.host, it.device, it.size)));
                    continue;
                }
            }
            for pieces in [&mut self.pieces, &mut self.read_ahead] {
                for piece in pieces.extract_if(.., |piece| device.contains(&piece.device)) {
                    let range = Range {
                        host: piece.host as usize,
                        device: piece.device,
                        size: piece.size,
                        ..range
                    };
                    self.buffered.push(BufferedDownload { range, sent: None, kept: Vec::new() });
                }
                // Each piece was joined to the one that came before it.
                pieces.iter_mut().for_each(|piece| piece.joined = false);
            }
        }
        Ok(())
    }

    /// Turns the spans into pieces. Those within `read_ahead` go to [`Self::read_ahead`].
    pub(super) fn finish(
        &mut self,
        table: &Table,
        direction: Direction,
        read_ahead: &core::ops::Range<Address>,
        observed: bool,
    ) {
        // In address order, the gap between two pieces is known to hold no third.
        if !self.spans.is_sorted_by_key(|span| span.range.device) {
            self.spans.sort_unstable_by_key(|span| span.range.device);
        }
        self.spans.dedup_by(|next, kept| {
            let ours = &mut kept.range;
            let its = next.range;
            let offset = (its.device - ours.device) as usize;
            let overlaps = offset < ours.size && its.host == ours.host.wrapping_add(offset);
            if overlaps {
                ours.size = ours.size.max(offset + its.size);
                kept.is_data |= next.is_data;
            }
            overlaps
        });
        self.private_pointers.sort_unstable();
        let mut last_block = NONE;
        for &Span { range, joinable_block, source, is_data } in &self.spans {
            if observed && is_data {
                self.ranges.push(range);
            }
            let begin = range.host;
            let end = range.host + range.size;
            let is_read_ahead = read_ahead.start <= range.device
                && range.device + range.size as u64 <= read_ahead.end;
            let mut splitter = SpanSplitter {
                range,
                at: begin,
                joined: joinable_block != NONE && joinable_block == last_block && !is_read_ahead,
                pieces: if is_read_ahead { &mut self.read_ahead } else { &mut self.pieces },
                patches: (direction == Direction::Upload).then_some(&mut self.patches),
            };
            match source {
                Source::Plain => {}
                Source::Attached => table.attached(begin, end).for_each(|p| splitter.pointer(p)),
                Source::Private => self.private_pointers.iter().for_each(|&p| splitter.pointer(p)),
                Source::Word(word) => splitter.pointer((begin, word)),
            }
            splitter.emit(end);
            // A span of nothing but pointers leaves a download no piece to join.
            let emitted = splitter.pieces.last().is_some_and(|piece| piece.device >= range.device);
            last_block = if emitted && !is_read_ahead { joinable_block } else { NONE };
        }
        for patch in &mut self.patches {
            self.pieces[patch.piece].host =
                (&raw mut patch.word).cast::<u8>().wrapping_add(patch.skip);
        }
    }
}

/// Cuts one span into pieces, from left to right.
struct SpanSplitter<'a> {
    range: Range,
    /// The host address reached.
    at: usize,
    joined: bool,
    pieces: &'a mut Vec<Piece>,
    /// Present for an upload, which sends a pointer's device value. A download leaves it out.
    patches: Option<&'a mut Vec<Patch>>,
}

impl SpanSplitter<'_> {
    fn emit(&mut self, until: usize) {
        if self.at < until {
            let device = self.range.device + (self.at - self.range.host) as u64;
            let mut piece = Piece::new(self.at as *mut u8, device, until - self.at);
            piece.joined = core::mem::replace(&mut self.joined, true);
            self.pieces.push(piece);
            self.at = until;
        }
    }

    fn pointer(&mut self, (address, word): (usize, Address)) {
        let end = (address + POINTER_SIZE).min(self.range.host + self.range.size);
        if end <= self.at.max(address) {
            return;
        }
        self.emit(address);
        if let Some(patches) = &mut self.patches {
            patches.push(Patch { piece: self.pieces.len(), word, skip: self.at - address });
            self.emit(end);
        }
        self.at = end;
    }
}
