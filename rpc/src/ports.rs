//! The buffer that client and server share.
//!
//! Each port has two mailboxes: the client writes the outbox and the server writes the inbox. The
//! client owns the port's header and packets while their low bits are equal, and the server while
//! they differ. A side hands the port over by flipping its own bit.

use crate::atomic::{AtomicU32, AtomicU64};
use crate::wire::{PACKET_WORDS, SharedPacket, express};
use crate::{Generation, Layout};

/// A view of the shared buffer, for a server or a client.
#[derive(Clone, Copy)]
pub struct Ports<'a> {
    pub(crate) generation: Generation,
    pub(crate) lanes: usize,
    pub(crate) inbox: &'a [AtomicU32],
    pub(crate) outbox: &'a [AtomicU32],
    /// A lane mask and an opcode for each port.
    pub(crate) headers: &'a [AtomicU64],
    pub(crate) packets: &'a [AtomicU64],
    /// The words of express calls. They are ordered by port, then word, then lane, so that the GPU
    /// can merge the accesses of a wave's lanes.
    pub(crate) express: &'a [AtomicU64],
}

impl<'a> Ports<'a> {
    /// Views the buffer at `buffer`.
    ///
    /// # Safety
    /// `buffer` is aligned to 8 and valid for [`Layout::buffer_bytes`] initialised bytes throughout
    /// `'a`, and host code touches those only through `Ports`.
    #[cfg(not(loom))]
    pub unsafe fn from_raw(layout: &Layout, buffer: *mut u8) -> Self {
        use core::slice::from_raw_parts;
        let at = layout.offsets();
        let ports = layout.ports as usize;
        let lanes = layout.demand.lanes as usize;
        let packet_words = ports * lanes * PACKET_WORDS;
        // SAFETY: `offsets` gives disjoint, aligned parts within `buffer_bytes`, and the caller
        // keeps that many bytes valid for `'a`.
        unsafe {
            Self {
                generation: layout.generation,
                lanes,
                inbox: from_raw_parts(buffer.add(at.inbox).cast(), ports),
                outbox: from_raw_parts(buffer.add(at.outbox).cast(), ports),
                headers: from_raw_parts(buffer.add(at.headers).cast(), ports * 2),
                packets: from_raw_parts(buffer.add(at.packets).cast(), packet_words),
                express: from_raw_parts(buffer.add(at.express).cast(), (at.end - at.express) / 8),
            }
        }
    }

    /// Makes a view from arrays of loom's atomics, which cannot be cast from raw memory.
    #[cfg(loom)]
    #[doc(hidden)]
    pub fn for_loom(layout: &Layout, mailboxes: &'a [AtomicU32], words: &'a [AtomicU64]) -> Self {
        let ports = layout.ports as usize;
        let lanes = layout.demand.lanes as usize;
        let (inbox, outbox) = mailboxes.split_at(ports);
        let (headers, rest) = words.split_at(ports * 2);
        let (packets, express) = rest.split_at(ports * lanes * PACKET_WORDS);
        Self { generation: layout.generation, lanes, inbox, outbox, headers, packets, express }
    }

    #[inline]
    pub(crate) fn count(&self) -> usize {
        self.inbox.len()
    }

    #[inline]
    pub(crate) fn lane_mask(&self, port: usize) -> &'a AtomicU64 {
        &self.headers[port * 2]
    }

    #[inline]
    pub(crate) fn opcode(&self, port: usize) -> &'a AtomicU64 {
        &self.headers[port * 2 + 1]
    }

    #[inline]
    pub(crate) fn packet(&self, port: usize, lane: usize) -> SharedPacket<'a> {
        SharedPacket(&self.packets[(port * self.lanes + lane) * PACKET_WORDS..][..PACKET_WORDS])
    }

    #[inline]
    pub(crate) fn express_word(&self, port: usize, word: usize, lane: usize) -> &'a AtomicU64 {
        &self.express[(port * express::WORDS + word) * self.lanes + lane]
    }
}
