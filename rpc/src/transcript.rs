//! Storage for the request or the reply of one call, in one block of memory that the host supplies.
//!
//! A *transcript* is a chain of rows, one for each item of the call. A row starts with the offset
//! of the next row, and a (start, length) pair for each calling lane. The lanes' bytes follow. The
//! pairs are in order of *rank*, which is a lane's position among the calling lanes.

use core::ffi::CStr;
use core::iter::successors;
use core::ops::{DerefMut, Range};

use crate::wire::{packet_from, word_from};
use crate::{Cause, Packet};

/// Memory for one call in progress, empty by default and released when dropped.
///
/// Without an allocator this can be an array and a length, or a block from a pool. A call needs the
/// total length of its streams, plus about 100 bytes for each item of each lane.
pub trait Bytes: Default + DerefMut<Target = [u8]> {
    /// Changes the length, keeping the contents and zeroing what is added. Returns `false`, with
    /// nothing changed, if there is no room. Shrinking always succeeds.
    #[must_use]
    fn try_resize(&mut self, length: usize) -> bool;
}

#[cfg(feature = "std")]
impl Bytes for std::vec::Vec<u8> {
    fn try_resize(&mut self, length: usize) -> bool {
        let has_room = self.try_reserve(length.saturating_sub(self.len())).is_ok();
        if has_room {
            self.resize(length, 0);
        }
        has_room
    }
}

/// The offset of a row in its transcript.
#[derive(Clone, Copy, Default)]
struct Row(usize);

impl Row {
    /// The offset of a lane's (start, length) pair.
    fn entry(self, rank: usize) -> usize {
        self.0 + 8 + rank * 16
    }

    /// Where a lane's bytes for this row are.
    fn span(self, transcript: &[u8], rank: usize) -> Range<usize> {
        let start = read_number(transcript, self.entry(rank));
        start..start + read_number(transcript, self.entry(rank) + 8)
    }
}

fn read_number(transcript: &[u8], at: usize) -> usize {
    word_from(&transcript[at..]) as usize
}

/// Everything that the lanes of one call have sent, or are to be sent.
#[derive(Default)]
pub(crate) struct Transcript<B> {
    bytes: B,
    last_row: Row,
    /// The length that `bytes` may reach.
    pub(crate) byte_limit: usize,
}

impl<B: Bytes> Transcript<B> {
    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Starts the row for the next item, with no bytes yet for any lane.
    pub(crate) fn push_row(&mut self, lanes: usize) -> Result<(), Cause> {
        let row = Row(self.len());
        self.grow(Row(0).entry(lanes) as u64)?;
        self.write_number(self.last_row.0, row.0);
        self.last_row = row;
        Ok(())
    }

    pub(crate) fn lane(&self, rank: usize) -> Request<'_> {
        Request { transcript: &self.bytes, rank }
    }

    fn grow(&mut self, by: u64) -> Result<(), Cause> {
        let length = usize::try_from(by).ok().and_then(|by| self.len().checked_add(by));
        match length {
            Some(length) if length <= self.byte_limit && self.bytes.try_resize(length) => Ok(()),
            _ => Err(Cause::TooLarge(by)),
        }
    }

    fn write_number(&mut self, at: usize, value: usize) {
        self.bytes[at..at + 8].copy_from_slice(&(value as u64).to_le_bytes());
    }
}

/// What one lane sent. Items are numbered as in [`Shape::request`](crate::Shape::request). An item
/// that is out of range reads as empty.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    transcript: &'a [u8],
    rank: usize,
}

impl<'a> Request<'a> {
    /// The bytes of an item.
    pub fn stream(self, item: usize) -> &'a [u8] {
        self.items().nth(item).unwrap_or_default()
    }

    /// The words of an item.
    pub fn packet(self, item: usize) -> Packet {
        packet_from(self.stream(item))
    }

    /// An item up to its first NUL.
    ///
    /// # Errors
    /// If it has none.
    pub fn text(self, item: usize) -> Result<&'a CStr, Cause> {
        CStr::from_bytes_until_nul(self.stream(item)).map_err(|_| Cause::BadText)
    }

    pub(crate) fn items(self) -> impl Iterator<Item = &'a [u8]> {
        let Self { transcript, rank } = self;
        let next =
            move |row: &Row| Some(Row(read_number(transcript, row.0))).filter(|next| next.0 != 0);
        successors(Some(Row(0)), next).map(move |row| &transcript[row.span(transcript, rank)])
    }
}

/// The operations on a transcript's last row. As a trait object, it spares [`Reply`] a type
/// parameter for the host's [`Bytes`].
pub(crate) trait LastRow {
    /// Lengthens a lane's bytes in the last row and returns the new part. Those bytes must be empty
    /// or at the end of the transcript, so finish each lane before starting the next.
    fn extend(&mut self, rank: usize, length: u64) -> Result<&mut [u8], Cause>;

    /// Shortens a lane's bytes in the last row. It must be the lane that was extended last.
    fn truncate(&mut self, rank: usize, length: usize);

    /// A lane's bytes in the last row.
    fn last_item(&mut self, rank: usize) -> &mut [u8];
}

impl<B: Bytes> LastRow for Transcript<B> {
    fn extend(&mut self, rank: usize, length: u64) -> Result<&mut [u8], Cause> {
        let end = self.len();
        let old_length = self.last_item(rank).len();
        self.grow(length)?;
        let entry = self.last_row.entry(rank);
        self.write_number(entry, end - old_length);
        self.write_number(entry + 8, old_length + length as usize);
        Ok(&mut self.bytes[end..])
    }

    fn truncate(&mut self, rank: usize, length: usize) {
        let span = self.last_row.span(&self.bytes, rank);
        if length < span.len() && self.bytes.try_resize(span.start + length) {
            self.write_number(self.last_row.entry(rank) + 8, length);
        }
    }

    fn last_item(&mut self, rank: usize) -> &mut [u8] {
        let span = self.last_row.span(&self.bytes, rank);
        // An emptied lane may start past the end.
        self.bytes.get_mut(span).unwrap_or_default()
    }
}

/// The reply to one lane: a stream and then a packet. The call's [`Shape`](crate::Shape) says which
/// of the two are sent.
pub struct Reply<'a> {
    /// The packet that ends the call. It starts as all zeros.
    pub packet: Packet,
    pub(crate) streams: &'a mut dyn LastRow,
    pub(crate) rank: usize,
}

impl Reply<'_> {
    /// Adds `length` zero bytes to the stream and returns them.
    ///
    /// # Errors
    /// If the server's memory limit does not allow it.
    pub fn extend(&mut self, length: u64) -> Result<&mut [u8], Cause> {
        self.streams.extend(self.rank, length)
    }

    /// Adds `bytes` to the stream.
    ///
    /// # Errors
    /// If the server's memory limit does not allow it.
    pub fn append(&mut self, bytes: &[u8]) -> Result<(), Cause> {
        self.extend(bytes.len() as u64).map(|added| added.copy_from_slice(bytes))
    }

    /// Shortens the stream to at most `length` bytes.
    pub fn truncate(&mut self, length: usize) {
        self.streams.truncate(self.rank, length);
    }

    pub(crate) fn stream(&mut self) -> &[u8] {
        self.streams.last_item(self.rank)
    }
}
