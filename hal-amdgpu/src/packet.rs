//! AQL packets.

use alloc::sync::Arc;
use core::mem::transmute;

use hsa_sys::{BarrierAndPacket, DispatchPacket, FenceScope, HeaderField, PacketType, Signal};
use offramp_core::hal::Address;

/// The dependencies of a command that were pending when it was submitted: one barrier's worth.
pub(crate) type Dependencies = heapless::Vec<hsa_sys::Signal, 5>;

/// A launch as a dispatch packet states it.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct DispatchShape {
    pub(crate) dimensions: u16,
    pub(crate) threads: [u16; 3],
    /// In work-items.
    pub(crate) grid: [u32; 3],
    pub(crate) lds_bytes: u32,
    pub(crate) private_bytes: u32,
}

/// Where an unfinished packet is. Its ring counts these to know when it is idle.
pub(crate) struct PacketPosition {
    pub(crate) queue: Arc<usize>,
    pub(crate) serial: u64,
}

impl PacketPosition {
    /// The address of the HSA queue.
    pub(crate) fn queue(&self) -> usize {
        *self.queue
    }
}

/// The 64 bytes of a packet. The first word holds the header, which publishes the rest.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Packet(pub(crate) [u32; 16]);

fn header(kind: PacketType, fences: FenceScope) -> u16 {
    (kind.0 << HeaderField::TYPE.0
        | fences.0 << HeaderField::SCACQUIRE_FENCE_SCOPE.0
        | fences.0 << HeaderField::SCRELEASE_FENCE_SCOPE.0) as u16
}

impl Packet {
    /// Runs a kernel, with fences that let the host and the copy engines share its memory.
    pub(crate) fn dispatch(
        kernel: u64,
        shape: &DispatchShape,
        arguments: Address,
        done: Signal,
    ) -> Self {
        let packet = DispatchPacket {
            header: header(PacketType::KERNEL_DISPATCH, FenceScope::SYSTEM),
            setup: shape.dimensions,
            workgroup_size_x: shape.threads[0],
            workgroup_size_y: shape.threads[1],
            workgroup_size_z: shape.threads[2],
            grid_size_x: shape.grid[0],
            grid_size_y: shape.grid[1],
            grid_size_z: shape.grid[2],
            private_segment_size: shape.private_bytes,
            group_segment_size: shape.lds_bytes,
            kernel_object: kernel,
            kernarg_address: arguments as _,
            completion_signal: done,
            ..DispatchPacket::default()
        };
        // SAFETY: the structure has no padding.
        Self(unsafe { transmute::<DispatchPacket, [u32; 16]>(packet) })
    }

    /// Holds up the queue until `after` have completed. Without `done` it only guards the next
    /// packet, which has fences of its own.
    pub(crate) fn barrier(after: &Dependencies, done: Option<Signal>) -> Self {
        let fences = if done.is_some() { FenceScope::SYSTEM } else { FenceScope::NONE };
        let mut packet = BarrierAndPacket {
            header: header(PacketType::BARRIER_AND, fences),
            completion_signal: done.unwrap_or_default(),
            ..BarrierAndPacket::default()
        };
        packet.dep_signal[..after.len()].copy_from_slice(after);
        // SAFETY: the structure has no padding.
        Self(unsafe { transmute::<BarrierAndPacket, [u32; 16]>(packet) })
    }

    /// Makes it wait for every earlier packet of its queue.
    pub(crate) fn after_all_earlier(mut self) -> Self {
        self.0[0] |= 1 << HeaderField::BARRIER.0;
        self
    }
}
