//! What travels through a port: opcodes, packets, byte streams and express words.

use crate::Generation;
use crate::atomic::{AtomicU64, Ordering::Relaxed};

/// What one lane sends or receives in one step.
pub type Packet = [u64; PACKET_WORDS];

pub(crate) const PACKET_WORDS: usize = 8;
pub(crate) const PACKET_BYTES: usize = PACKET_WORDS * 8;
pub(crate) const MAX_LANES: usize = 64;

/// From LLVM 20 on, the top byte of an opcode names its owner.
const LIBC_CLASS: u32 = 0x6300_0000;
/// The opcode with which LLVM's OpenMP device runtime calls a host function.
const OPENMP_HOST_CALL: u32 = 0x6f00_0000;
/// The opcodes with which AMD's device runtime allocates and frees, in the same way as LLVM's libc.
const AMD_MALLOC: u32 = 0x6f00_0004;
const AMD_FREE: u32 = 0x6f00_0005;
/// `printf` to stdout with every argument in an 8-byte slot, as `offramp/rpc.h` sends it.
const PRINTF_SLOTS: u32 = 0x7200_0000;

macro_rules! operations {
    ($($name:ident)*) => {
        /// The built-in operations. Up to `System`, each discriminant is the operation's number in
        /// LLVM's libc, so the order must not change.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Op { $($name,)* PrintfSlots }

        const LIBC_OPS: &[Op] = &[$(Op::$name),*];
    };
}

operations! {
    Noop Exit WriteStdout WriteStderr Write WriteLine Read ReadLine Open Close Malloc Free HostCall
    Abort Eof Error ClearError Seek Tell Flush Unget PrintfStdout PrintfStderr Printf
    PrintfStdoutPacked PrintfStderrPacked PrintfPacked Remove Rename System
}

impl Op {
    pub(crate) fn decode(generation: Generation, opcode: u32) -> Option<Self> {
        match (generation, opcode) {
            (Generation::Llvm19, _) if opcode > Self::Remove as u32 => None,
            (Generation::Offramp, PRINTF_SLOTS) => Some(Self::PrintfSlots),
            (_, OPENMP_HOST_CALL) => Some(Self::HostCall),
            (Generation::Llvm22 | Generation::Llvm23, AMD_MALLOC) => Some(Self::Malloc),
            (Generation::Llvm22 | Generation::Llvm23, AMD_FREE) => Some(Self::Free),
            _ => LIBC_OPS.get(opcode.checked_sub(libc_class(generation))? as usize).copied(),
        }
    }

    pub(crate) fn encode(self, generation: Generation) -> u32 {
        libc_class(generation) + self as u32
    }
}

/// What one of the opcodes of AMD's device runtime that the server lacks is for.
pub(crate) fn amd_service(opcode: u32) -> Option<&'static str> {
    match opcode {
        0x6f00_0001..=0x6f00_0003 => Some("Emissary APIs, such as printf and Fortran I/O"),
        0x6f00_0006 => Some("address sanitizer"),
        _ => None,
    }
}

fn libc_class(generation: Generation) -> u32 {
    if generation == Generation::Llvm19 { 0 } else { LIBC_CLASS }
}

/// The lanes in `mask`, lowest first.
pub(crate) fn lanes_of(mut mask: u64) -> impl Iterator<Item = usize> {
    core::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// Reads a little-endian word from the first 8 bytes. Missing bytes count as zero.
#[inline]
pub(crate) fn word_from(bytes: &[u8]) -> u64 {
    match bytes.first_chunk() {
        Some(whole) => u64::from_le_bytes(*whole),
        None => bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

/// Reads a packet from the first 64 bytes. Missing bytes count as zero.
#[inline]
pub(crate) fn packet_from(bytes: &[u8]) -> Packet {
    core::array::from_fn(|index| word_from(bytes.get(index * 8..).unwrap_or_default()))
}

/// How many rounds a stream of `length` bytes takes. A round is one packet from each lane, and the
/// first packet starts with a word that holds the length.
pub(crate) fn stream_rounds(length: usize) -> usize {
    length.saturating_add(8).div_ceil(PACKET_BYTES)
}

/// One lane's packet in the shared buffer.
///
/// The words are atomic because a faulty kernel may write them at any time, whatever the protocol
/// says. The accesses are relaxed, since the mailboxes order them.
#[derive(Clone, Copy)]
pub(crate) struct SharedPacket<'a>(pub(crate) &'a [AtomicU64]);

impl SharedPacket<'_> {
    #[inline]
    pub(crate) fn word(self, index: usize) -> u64 {
        self.0[index].load(Relaxed)
    }

    /// Writes the leading words and leaves the rest alone.
    #[inline]
    pub(crate) fn write(self, words: &[u64]) {
        for (shared, &word) in self.0.iter().zip(words) {
            shared.store(word, Relaxed);
        }
    }

    /// Writes the part of `stream` that is sent in `round`.
    #[inline]
    pub(crate) fn write_stream(self, round: usize, stream: &[u8]) {
        if round == 0 {
            self.write(&[stream.len() as u64]);
        }
        let (first_word, offset) = stream_position(round);
        Self(&self.0[first_word..]).write_bytes(stream.get(offset..).unwrap_or_default());
    }

    /// Writes as many of `bytes` as fit.
    #[inline]
    pub(crate) fn write_bytes(self, bytes: &[u8]) {
        for (shared, bytes) in self.0.iter().zip(bytes.chunks(8)) {
            shared.store(word_from(bytes), Relaxed);
        }
    }

    /// Copies the data of `round` to its place in `stream`. What lies beyond the end of `stream` is
    /// dropped.
    #[inline]
    pub(crate) fn read_stream(self, round: usize, stream: &mut [u8]) {
        let (first_word, offset) = stream_position(round);
        Self(&self.0[first_word..]).read_bytes(stream.get_mut(offset..).unwrap_or_default());
    }

    /// Fills as many of `bytes` as the packet holds.
    #[inline]
    pub(crate) fn read_bytes(self, bytes: &mut [u8]) {
        for (shared, bytes) in self.0.iter().zip(bytes.chunks_mut(8)) {
            for (to, from) in bytes.iter_mut().zip(shared.load(Relaxed).to_le_bytes()) {
                *to = from;
            }
        }
    }
}

/// The first packet word that holds data in `round`, and that data's offset in the stream.
#[inline]
fn stream_position(round: usize) -> (usize, usize) {
    if round == 0 { (1, 0) } else { (0, round * PACKET_BYTES - 8) }
}

/// The format of an express call: a host call that takes one round trip over the bus. Only
/// offramp's own clients make them.
///
/// An ordinary call needs a fence between its data and its mailbox, and reads the reply only after
/// it has seen the mailbox change. Each of those costs another trip. In an express call every word
/// carries its own `PENDING` bit, so the words may arrive in any order, and the client polls the
/// reply itself. The server clears the bit in every word of a request, so an old word is never
/// taken for a new one.
pub(crate) mod express {
    /// How many words each lane has: the head, and then the argument.
    pub(crate) const WORDS: usize = 4;
    pub(crate) const MAX_ARGUMENT: usize = (WORDS - 1) * 8;
    /// Set in each word of a request, and clear in each word of a reply.
    pub(crate) const PENDING: u64 = 1 << 63;
    /// The head holds the function's address below this bit, and the argument's size from it.
    pub(crate) const SIZE_SHIFT: usize = 48;
    /// `PENDING` takes the top bit of each argument word, so the head keeps those bits from here.
    pub(crate) const TOP_BITS_SHIFT: usize = 56;
    /// From this bit up, the outbox holds the number of lanes in an express call. Zero there means
    /// an ordinary step.
    pub(crate) const LANES_SHIFT: u32 = 8;

    /// How many words follow the head. There is always at least one, since the reply needs two
    /// words.
    #[inline]
    pub(crate) fn argument_words(size: usize) -> usize {
        size.div_ceil(8).max(1)
    }
}
