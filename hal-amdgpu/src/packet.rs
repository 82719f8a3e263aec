//! AQL packets.

use core::mem::transmute;

use hsa_sys::{BarrierAndPacket, DispatchPacket, FenceScope, HeaderField, PacketType, Signal};
use offramp_core::hal::Address;

use crate::code::DispatchShape;
use crate::signal::Dependencies;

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
