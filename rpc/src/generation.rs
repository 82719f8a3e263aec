//! The kinds of client that a device image can hold, and how to tell them apart.

use core::fmt;

/// Which client a device image holds. This fixes the buffer's layout and the opcodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Generation {
    /// LLVM 19's libc: 16-bit opcodes, and a symbol that points to the client.
    Llvm19,
    /// LLVM 22's libc and OpenMP device runtime.
    Llvm22,
    /// LLVM 23's libc and OpenMP device runtime. The buffer starts with a doorbell, and there can
    /// be more ports.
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
    /// The symbol names under which an image may hold a client. An image may have several clients,
    /// and each needs a buffer and a server of its own.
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

    /// The name of the client's symbol.
    #[doc(hidden)]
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
    pub(crate) const fn port_limit(self) -> u32 {
        match self {
            Self::Llvm19 | Self::Llvm22 => 4096,
            Self::Llvm23 => 16384,
            // Our client has no fixed table. This limit only keeps its 32-bit index arithmetic from
            // overflowing.
            Self::Offramp => 1 << 22,
        }
    }

    /// The size of the client's structure on the device. LLVM's clients hold a count, some pointers
    /// and a lock bit for each port. Ours is a `client::Descriptor`.
    pub(crate) const fn client_bytes(self) -> usize {
        match self {
            Self::Llvm19 | Self::Llvm22 => 40 + self.port_limit() as usize / 8,
            Self::Llvm23 => 48 + self.port_limit() as usize / 8,
            Self::Offramp => 56,
        }
    }
}
