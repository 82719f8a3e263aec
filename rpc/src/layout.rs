//! Where things are in the shared buffer and in each generation's client.

use core::ops::Deref;

use crate::Generation;
use crate::wire::{PACKET_BYTES, express};

/// What a device asks of the ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    /// Compute units times waves per unit, or multiprocessors times resident warps.
    pub resident_waves: u32,
    /// Lanes in a wave, from 1 to 64.
    pub lanes: u32,
    /// Ports that one wave may hold at once. 1 suits a client that makes one synchronous call at a
    /// time; lanes that diverge and are scheduled independently can each hold one.
    pub ports_per_wave: u32,
}

/// The ports of one client on one device. Made by [`new`](Self::new) or [`bounded`](Self::bounded).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub(crate) generation: Generation,
    pub(crate) demand: Demand,
    pub(crate) ports: u32,
}

/// Byte offsets in the buffer. The mailboxes are named as the client sees them.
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

    /// The size of the shared buffer: host memory, zeroed, aligned to at least 8 bytes, that the
    /// device can read and write coherently while a kernel runs.
    pub fn buffer_bytes(&self) -> usize {
        self.offsets().end
    }

    /// The size of the client's locks: zeroed device memory. 0 if the client holds its own.
    pub fn lock_bytes(&self) -> usize {
        if self.generation == Generation::Offramp { self.ports as usize * 4 } else { 0 }
    }

    /// The bytes to copy over the client before the first launch, given the addresses at which the
    /// device sees the buffer and the locks. See [`Generation::symbol_is_pointer`] for where.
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
        // Ours keeps what the two sides write on separate cache lines.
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
