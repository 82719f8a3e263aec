//! Where things are in the shared buffer and in each generation's client.

use core::{fmt, ops::Deref};

use crate::Demand;
use crate::client::Descriptor;
use crate::wire::{PACKET_BYTES, express};

/// A client's binary interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Generation {
    /// LLVM 19's libc: 16-bit opcodes, and a symbol that points to the client.
    Llvm19,
    /// LLVM 22's libc and OpenMP device runtime.
    Llvm22,
    /// LLVM 23's: a doorbell comes first, and there are more ports.
    Llvm23,
    /// `offramp/rpc.h` and [`client`](crate::client): LLVM 22's protocol, with locks in device
    /// memory of their own and express host calls.
    Offramp,
}

/// A client symbol with an unknown name or size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnknownClient {
    /// The symbol's size in bytes.
    pub size: u64,
}

impl fmt::Display for UnknownClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the image has an RPC client of {} bytes, which is no known layout; build it with \
             LLVM 19, 22 or 23, or with this release's offramp/rpc.h",
            self.size
        )
    }
}

impl core::error::Error for UnknownClient {}

impl Generation {
    /// The names under which an image may hold a client. An image may have several clients; each
    /// needs a buffer and a server of its own.
    pub const SYMBOLS: &[&str] =
        &[Self::Offramp.symbol(), Self::Llvm22.symbol(), Self::Llvm19.symbol()];

    /// Identifies a client from its ELF symbol.
    ///
    /// # Errors
    /// If no generation has a symbol of that name and size.
    pub fn recognise(name: &str, size: u64) -> Result<Self, UnknownClient> {
        [Self::Offramp, Self::Llvm19, Self::Llvm22, Self::Llvm23]
            .into_iter()
            .find(|known| {
                let known_size = if known.symbol_is_pointer() { 8 } else { known.client_bytes() };
                known.symbol() == name && known_size as u64 == size
            })
            .ok_or(UnknownClient { size })
    }

    /// The client's symbol.
    pub const fn symbol(self) -> &'static str {
        match self {
            Self::Llvm19 => "__llvm_libc_rpc_client",
            Self::Llvm22 | Self::Llvm23 => "__llvm_rpc_client",
            Self::Offramp => "__offramp_rpc_client",
        }
    }

    /// Whether the symbol holds the client's device address instead of the client.
    pub const fn symbol_is_pointer(self) -> bool {
        matches!(self, Self::Llvm19)
    }

    /// The most ports that the client can use.
    pub const fn port_limit(self) -> u32 {
        match self {
            Self::Llvm19 | Self::Llvm22 => 4096,
            Self::Llvm23 => 16384,
            // Only keeps 32-bit index arithmetic on the device from overflowing.
            Self::Offramp => 1 << 22,
        }
    }

    /// LLVM's clients are a count, some pointers and a lock bit for each port.
    const fn client_bytes(self) -> usize {
        match self {
            Self::Llvm19 | Self::Llvm22 => 40 + self.port_limit() as usize / 8,
            Self::Llvm23 => 48 + self.port_limit() as usize / 8,
            Self::Offramp => size_of::<Descriptor>(),
        }
    }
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
