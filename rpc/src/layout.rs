//! The size of the shared buffer, the place of each part in it, and the bytes that tell a client
//! those places.

use core::ops::Deref;

use crate::Generation;
use crate::wire::{PACKET_BYTES, express};

/// The facts about a device that decide how many ports it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    /// How many waves the device can hold at once: its compute units (multiprocessors, on NVIDIA)
    /// times the waves that each can hold.
    pub resident_waves: u32,
    /// Lanes in a wave, from 1 to 64.
    pub lanes: u32,
    /// How many ports one wave may hold at once. 1 suits a client that makes one synchronous call
    /// at a time. Where diverged lanes are scheduled independently, each of them can hold a port.
    pub ports_per_wave: u32,
}

/// The ports of one client on one device. Made by [`new`](Self::new) or [`bounded`](Self::bounded).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub(crate) generation: Generation,
    pub(crate) demand: Demand,
    pub(crate) ports: u32,
}

/// The byte offset of each part of the buffer. "Inbox" and "outbox" are from the client's point of
/// view.
pub(crate) struct Offsets {
    pub(crate) inbox: usize,
    pub(crate) outbox: usize,
    pub(crate) headers: usize,
    pub(crate) packets: usize,
    pub(crate) express: usize,
    pub(crate) end: usize,
}

impl Layout {
    /// The client that this layout is for.
    pub fn generation(&self) -> Generation {
        self.generation
    }

    /// The number of ports.
    pub fn ports(&self) -> u32 {
        self.ports
    }

    /// The size of the shared buffer. It must be zeroed host memory, aligned to at least 8 bytes,
    /// that the device can read and write coherently while a kernel runs.
    pub fn buffer_bytes(&self) -> usize {
        self.offsets().end
    }

    /// How much zeroed device memory the client needs for its port locks. This is 0 for LLVM's
    /// clients, which hold their locks themselves.
    pub fn lock_bytes(&self) -> usize {
        if self.generation == Generation::Offramp { self.ports as usize * 4 } else { 0 }
    }

    /// The bytes to copy over the client before the first launch. `buffer` and `locks` are device
    /// addresses. [`Generation::symbol_is_pointer`] says how to find the client.
    pub fn client_image(&self, buffer: u64, locks: u64) -> ClientImage {
        let at = self.offsets();
        let [inbox, outbox, headers, packets, express] =
            [at.inbox, at.outbox, at.headers, at.packets, at.express].map(|at| buffer + at as u64);
        let ports = u64::from(self.ports);
        let words: &[u64] = match self.generation {
            Generation::Llvm19 | Generation::Llvm22 => &[ports, inbox, outbox, headers, packets],
            // The doorbell stays zeroed, which tells the client that the server polls.
            Generation::Llvm23 => &[ports, buffer, inbox, outbox, headers, packets],
            Generation::Offramp => {
                let counts = ports | u64::from(self.demand.lanes) << 32;
                &[counts, inbox, outbox, headers, packets, express, locks]
            }
        };
        let mut image = ClientImage { bytes: [0; _], length: self.generation.client_bytes() };
        for (bytes, word) in image.bytes.as_chunks_mut().0.iter_mut().zip(words) {
            *bytes = word.to_le_bytes();
        }
        image
    }

    pub(crate) fn offsets(&self) -> Offsets {
        let ports = self.ports as usize;
        let all_lanes = ports * self.demand.lanes as usize;
        // Our own layout puts each part on cache lines of its own, so that the two sides' writes do
        // not contend. LLVM's layouts are fixed by its clients.
        let (inbox, alignment, express_bytes) = match self.generation {
            Generation::Llvm19 | Generation::Llvm22 => (0, 4, 0),
            Generation::Llvm23 => (64, 4, 0),
            Generation::Offramp => (0, 128, all_lanes * express::WORDS * 8),
        };
        let after = |start: usize, bytes: usize| (start + bytes).next_multiple_of(alignment);
        let outbox = after(inbox, ports * 4);
        let headers = after(outbox, ports * 4);
        let packets = after(headers, ports * 16);
        let express = after(packets, all_lanes * PACKET_BYTES);
        Offsets { inbox, outbox, headers, packets, express, end: express + express_bytes }
    }
}

/// A client's initial bytes.
pub struct ClientImage {
    bytes: [u8; Generation::Llvm23.client_bytes()],
    length: usize,
}

impl Deref for ClientImage {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}
