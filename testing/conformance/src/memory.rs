//! Handles to a check's memory, and the data that goes in it.
//!
//! The [`Fixture`](crate::fixture::Fixture) owns all memory and outlives every stream, so a handle
//! is valid for as long as any work can use it.

use std::marker::PhantomData;
use std::{ptr, slice};

use offramp_core::hal::Address;

pub(crate) const WORD: usize = size_of::<u64>();

#[derive(Clone, Copy)]
pub(crate) enum OnHost {}
#[derive(Clone, Copy)]
pub(crate) enum OnDevice {}

/// A range of memory on the host or on the device.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a, Side> {
    pub(crate) address: Address,
    pub(crate) size: usize,
    marker: PhantomData<(&'a (), Side)>,
}

impl<Side> Span<'_, Side> {
    /// # Safety
    /// The range is valid on that side for as long as the handle lives.
    pub(crate) unsafe fn new(address: Address, size: usize) -> Self {
        Self { address, size, marker: PhantomData }
    }

    pub(crate) fn part(&self, offset: usize, size: usize) -> Self {
        assert!(offset + size <= self.size, "a check stays within its memory");
        Self { address: self.address + offset as u64, size, marker: PhantomData }
    }

    pub(crate) fn words(&self, first: usize, count: usize) -> Self {
        self.part(first * WORD, count * WORD)
    }
}

/// A check calls these only while no unfinished work uses the bytes.
impl Span<'_, OnHost> {
    pub(crate) fn read(&self) -> Vec<u8> {
        // SAFETY: the range is valid host memory.
        unsafe { slice::from_raw_parts(self.address as *const u8, self.size) }.to_vec()
    }

    pub(crate) fn write(&self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.size);
        // SAFETY: the range is valid host memory, and has as many bytes as the slice.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.address as *mut u8, self.size) };
    }

    pub(crate) fn read_words(&self) -> Vec<u64> {
        to_words(&self.read())
    }
}

pub(crate) fn to_words(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect()
}

pub(crate) fn to_bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// What the kernel `transform` makes of a word. Two of them never commute, which shows their order.
pub(crate) fn transformed(word: u64, addend: u64) -> u64 {
    word.wrapping_mul(3).wrapping_add(addend)
}

/// A repeatable stream of numbers (SplitMix64).
pub(crate) struct Random(pub(crate) u64);

impl Random {
    pub(crate) fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub(crate) fn below(&mut self, limit: usize) -> usize {
        self.word() as usize % limit
    }

    pub(crate) fn words(&mut self, count: usize) -> Vec<u64> {
        (0..count).map(|_| self.word()).collect()
    }

    /// Random bytes. To save time a long run repeats, but with a prime period, so that a chunk
    /// which is copied to the wrong place still shows.
    pub(crate) fn bytes(&mut self, size: usize) -> Vec<u8> {
        const PERIOD: usize = 4093;
        let mut bytes = to_bytes(&self.words(size.min(PERIOD).div_ceil(WORD)));
        bytes.truncate(PERIOD);
        let mut bytes = bytes.repeat(size.div_ceil(PERIOD));
        bytes.truncate(size);
        bytes
    }
}
