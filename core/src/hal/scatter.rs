//! The table in pinned memory from which [`Command::Scatter`](super::Command::Scatter) makes
//! several small uploads.

use core::iter;

use super::Address;

/// Several small uploads, as a table in pinned memory.
///
/// The table has `slots` slots of [`SLOT`](Self::SLOT) bytes, and then a header for each slot. An
/// upload's bytes fill as many slots as they need. A header is two 64-bit numbers: the slot's
/// destination, and how many bytes of its upload are left from there on. Both are multiples of
/// [`WORD`](Self::WORD). So a kernel can handle each slot by itself, and read all that it needs
/// from the host at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Scatter {
    /// The address of the first slot, which is a multiple of 16.
    pub table: Address,
    /// The number of slots.
    pub slots: usize,
}

type Header = [u64; 2];

impl Scatter {
    /// The bytes in a slot.
    pub const SLOT: usize = 128;
    /// Each destination and size is a multiple of this.
    pub const WORD: usize = 4;

    /// The size of a table that has this many slots.
    pub(crate) fn table_size(slots: usize) -> usize {
        slots * (Self::SLOT + size_of::<Header>())
    }

    /// The address of the slot with this index.
    pub(crate) fn slot(&self, index: usize) -> Address {
        self.table + (index * Self::SLOT) as u64
    }

    /// The address of the first header.
    pub fn headers(&self) -> Address {
        self.slot(self.slots)
    }

    /// Writes the headers of an upload that starts in slot `first`. Returns the next free slot.
    ///
    /// # Safety
    /// The table is writable, is aligned to 16 bytes, and has room for the upload.
    pub(crate) unsafe fn describe(&self, first: usize, to: Address, size: usize) -> usize {
        let headers = self.headers() as *mut Header;
        for (index, offset) in (first..).zip((0..size as u64).step_by(Self::SLOT)) {
            // SAFETY: the caller's promise.
            unsafe { headers.add(index).write([to + offset, size as u64 - offset]) };
        }
        first + size.div_ceil(Self::SLOT)
    }

    /// The destination, the source and the size of each upload.
    ///
    /// # Safety
    /// The command that has this table is unfinished for as long as the result is used.
    pub unsafe fn uploads(self) -> impl Iterator<Item = (Address, Address, usize)> {
        let mut index = 0;
        iter::from_fn(move || {
            let header = (index < self.slots).then_some(self.headers() as *const Header)?;
            // SAFETY: the table of an unfinished command is readable, and has this header.
            let [to, size] = unsafe { header.add(index).read() };
            let from = self.slot(index);
            index += (size as usize).div_ceil(Self::SLOT);
            Some((to, from, size as usize))
        })
    }
}
