//! The client, which makes calls from NVPTX or AMDGPU code, or from host threads.
//!
//! Port sizing assumes that a lane holds one port at a time and leaves no call unfinished. A
//! [`Caller`] enforces both: a [`Port`] exists only inside [`Caller::call`], which borrows the
//! caller mutably and returns once the server has handed the port back.
//!
//! ```compile_fail,E0499
//! # use offramp_rpc::client::{Caller, Wave};
//! fn two_ports(caller: &mut Caller<impl Wave>) {
//!     caller.call(1, |_first| caller.call(2, |_second| ()));
//! }
//! ```
//!
//! ```compile_fail
//! # use offramp_rpc::client::{Caller, Wave};
//! fn port_outlives_call(caller: &mut Caller<impl Wave>) {
//!     let _port = caller.call(1, |port| port);
//! }
//! ```

mod calls;
#[cfg(any(target_arch = "nvptx64", target_arch = "amdgpu"))]
mod gpu;
mod port;

pub use calls::Arg;
#[cfg(any(target_arch = "nvptx64", target_arch = "amdgpu"))]
pub use gpu::Gpu;
pub use port::Port;

use crate::atomic::{AtomicU32, AtomicU64};
use crate::{Generation, Ports};

/// How a lane works with the others in its wave.
pub trait Wave {
    /// This lane's number.
    fn lane(&self) -> u32;

    /// The mask of the lanes that reached this point together with this one. They can share a port.
    fn converged(&self) -> u64;

    /// Waits for the lanes in `mask`, makes their writes visible to each other, and returns the
    /// mask of those whose `vote` is true.
    fn ballot(&self, mask: u64, vote: bool) -> u64;

    /// Waits for the lanes in `mask`, and returns the lowest one's `value`.
    fn broadcast(&self, mask: u64, value: u32) -> u32;

    /// The port at which this wave starts its search for a free one, taken modulo `ports`. The
    /// search is shortest if different waves give different answers.
    fn home(&self, ports: u32) -> u32;

    /// Waits a little before the next poll. `attempts` is how many earlier pauses this wait has
    /// had.
    fn pause(&self, attempts: u32);
}

/// A host thread: a wave of one lane.
#[derive(Clone, Copy, Debug, Default)]
pub struct Thread {
    /// The port to try first.
    pub home: u32,
}

impl Wave for Thread {
    fn lane(&self) -> u32 {
        0
    }

    fn converged(&self) -> u64 {
        1
    }

    fn ballot(&self, _: u64, vote: bool) -> u64 {
        vote.into()
    }

    fn broadcast(&self, _: u64, value: u32) -> u32 {
        value
    }

    fn home(&self, _: u32) -> u32 {
        self.home
    }

    fn pause(&self, attempts: u32) {
        match attempts {
            #[cfg(feature = "std")]
            256.. => std::thread::yield_now(),
            _ => core::hint::spin_loop(),
        }
    }
}

/// The shared buffer and the locks that divide its ports among waves.
#[derive(Clone, Copy)]
pub struct Client<'a> {
    ports: Ports<'a>,
    /// A word for each port. It says whether the port is locked, and keeps a copy of the outbox's
    /// bit, since reading the outbox itself would cross the bus.
    locks: &'a [AtomicU32],
}

impl<'a> Client<'a> {
    /// A client of `ports`. All clients of a buffer must share `locks`, which has a word for each
    /// port and must be zeroed whenever the buffer is.
    ///
    /// # Panics
    /// If there are fewer locks than ports.
    #[doc(hidden)]
    pub fn new(ports: Ports<'a>, locks: &'a [AtomicU32]) -> Self {
        assert!(locks.len() >= ports.count(), "each port needs a lock");
        Self { ports, locks }
    }

    /// Gives this lane its handle for making calls.
    ///
    /// Make one at the kernel's entry and pass it down. With two, a lane could start one call
    /// inside another, which needs a [`ports_per_wave`](crate::Demand::ports_per_wave) of 2.
    pub fn into_caller<W: Wave>(self, wave: W) -> Caller<'a, W> {
        Caller { client: self, wave }
    }
}

/// One lane's handle for making calls. It holds at most one port at a time.
pub struct Caller<'a, W> {
    client: Client<'a>,
    wave: W,
}

impl<W: Wave> Caller<'_, W> {
    /// Opens a port together with the converged lanes that have the same `opcode`, runs `exchange`
    /// on it and closes it.
    ///
    /// Those lanes must all take the same steps, starting with a send, and the steps must match the
    /// opcode's [`Shape`](crate::Shape).
    #[inline]
    pub fn call<R>(&mut self, opcode: u32, exchange: impl FnOnce(&mut Port<W>) -> R) -> R {
        let mut port = Port::lock(&self.client, &self.wave, self.lanes_calling(opcode));
        port.write_header(opcode);
        let result = exchange(&mut port);
        port.close();
        result
    }

    /// The mask of the converged lanes that have the same `opcode` as this one. Lanes can be
    /// converged here even though they came from different calls.
    #[inline]
    fn lanes_calling(&self, opcode: u32) -> u64 {
        let mut undecided = self.wave.converged();
        loop {
            let matches = self.wave.broadcast(undecided, opcode) == opcode;
            let group = self.wave.ballot(undecided, matches);
            if matches {
                return group;
            }
            undecided &= !group;
        }
    }
}

/// The contents of `__offramp_rpc_client`, which the runtime fills before the first launch.
///
/// ```
/// # use offramp_rpc::client::Descriptor;
/// #[unsafe(export_name = "__offramp_rpc_client")]
/// static mut CLIENT: Descriptor = Descriptor::UNCONNECTED;
/// ```
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Descriptor {
    ports: u32,
    lanes: u32,
    inbox: *const AtomicU32,
    outbox: *const AtomicU32,
    headers: *const AtomicU64,
    packets: *const AtomicU64,
    express: *const AtomicU64,
    locks: *const AtomicU32,
}

#[cfg(target_pointer_width = "64")]
const _: () = assert!(size_of::<Descriptor>() == Generation::Offramp.client_bytes());

impl Descriptor {
    /// The value until a runtime connects the client.
    // SAFETY: zero is valid for integers and raw pointers.
    pub const UNCONNECTED: Self = unsafe { core::mem::zeroed() };

    /// The client, or `None` if no runtime connected it.
    ///
    /// # Safety
    /// This is [`UNCONNECTED`](Self::UNCONNECTED) or a [`client_image`](crate::Layout::client_image)
    /// whose buffer and locks outlive `'a`.
    #[inline]
    pub unsafe fn client<'a>(self) -> Option<Client<'a>> {
        use crate::wire::{PACKET_WORDS, express};
        use core::slice::from_raw_parts;
        let count = self.ports as usize;
        let lanes = self.lanes as usize;
        // SAFETY: `count` is not zero, so this is a client image, whose memory the caller keeps
        // alive for `'a`. The lengths are those that `Layout::offsets` reserves.
        (count > 0).then(|| unsafe {
            let ports = Ports {
                generation: Generation::Offramp,
                lanes,
                inbox: from_raw_parts(self.inbox, count),
                outbox: from_raw_parts(self.outbox, count),
                headers: from_raw_parts(self.headers, count * 2),
                packets: from_raw_parts(self.packets, count * lanes * PACKET_WORDS),
                express: from_raw_parts(self.express, count * lanes * express::WORDS),
            };
            Client { ports, locks: from_raw_parts(self.locks, count) }
        })
    }
}
