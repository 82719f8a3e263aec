//! Device memory that a launch needs for the device runtime's own use.

use offramp_core::hal::Address;

/// One 64-bit word of a [`Scratch`] header.
#[derive(Clone, Copy, Debug)]
pub(crate) enum HeaderWord {
    /// A plain number.
    Value(u64),
    /// The device address of the byte at this offset in the buffer.
    InBuffer(u64),
}

/// Device memory that one launch needs beside its mapped data, such as room for the partial results
/// of a reduction.
///
/// It has two parts, which may lie anywhere: a small header that the host fills in, and a buffer
/// that starts out undefined. Both must last until the kernel has finished.
#[derive(Clone, Copy, Debug)]
pub struct Scratch {
    pub(crate) header: [Option<HeaderWord>; 4],
    /// The size of the buffer in bytes.
    pub buffer_size: usize,
}

impl Scratch {
    /// The size of the header in bytes.
    pub fn header_size(&self) -> usize {
        self.header(0).count() * size_of::<u64>()
    }

    /// The words to upload to the header, given the buffer's device address.
    pub fn header(&self, buffer: Address) -> impl Iterator<Item = u64> + use<> {
        self.header.into_iter().flatten().map(move |word| match word {
            HeaderWord::Value(value) => value,
            HeaderWord::InBuffer(offset) => buffer + offset,
        })
    }
}
