//! A kernel dispatch, checked against what its kernel needs.

use std::sync::Arc;

use super::packet::Packet;
use crate::code::{Code, HiddenArgument, Kernel};
use crate::memory::{Memory, Region};
use crate::status::{Error, Status, require};
use crate::topology::{Grain, LDS_BYTES, MAX_GROUP_SIZE};

/// About 8 MiB for each wave.
const MAX_PRIVATE_BYTES: u32 = 131_056;

pub(crate) struct Dispatch {
    pub(crate) kernel: Arc<Kernel>,
    pub(super) packet: Packet,
    /// The queue's doorbell signal.
    pub(super) queue: u64,
    pub(super) index: u64,
    /// Where the arguments are, and what they were when the packet was published.
    arguments: Option<(Region, Vec<u8>)>,
}

impl Dispatch {
    pub(super) fn new(
        packet: Packet,
        (queue, index): (u64, u64),
        gpu: usize,
        code: &Code,
        memory: &Memory,
    ) -> Self {
        let object = packet.kernel_object();
        let Some(kernel) = code.kernels.get(&object).filter(|kernel| kernel.gpu == gpu) else {
            violation!("{object:#x} is not a kernel object of a frozen executable on GPU {gpu}")
        };
        let mut dispatch =
            Self { kernel: Arc::clone(kernel), packet, queue, index, arguments: None };
        if dispatch.hardware_check().is_ok() {
            dispatch.check_geometry();
            dispatch.check_segments();
            dispatch.record_arguments(memory);
        }
        dispatch
    }

    /// The errors that a real packet processor reports to the queue's callback.
    pub(super) fn hardware_check(&self) -> Status {
        let packet = &self.packet;
        require((1..=3).contains(&packet.dimensions()), Error::INCOMPATIBLE_ARGUMENTS)?;
        require(
            (1..=MAX_GROUP_SIZE.into()).contains(&self.group_items()),
            Error::INVALID_ARGUMENT,
        )?;
        require(packet.lds_bytes() <= LDS_BYTES, Error::INVALID_ALLOCATION)?;
        require(packet.private_bytes() <= MAX_PRIVATE_BYTES, Error::OUT_OF_RESOURCES)
    }

    pub(super) fn group_items(&self) -> u64 {
        self.packet.group_size().into_iter().map(u64::from).product()
    }

    pub(super) fn group_counts(&self) -> [u32; 3] {
        let (grid, group) = (self.packet.grid(), self.packet.group_size());
        std::array::from_fn(|axis| grid[axis].div_ceil(group[axis]))
    }

    fn check_geometry(&self) {
        let Kernel { name, metadata, .. } = &*self.kernel;
        let (grid, group) = (self.packet.grid(), self.packet.group_size());
        for axis in 0..3 {
            if grid[axis] < group[axis] {
                violation!(
                    "{name}: the grid {grid:?} counts work-items, so it must be at least the group \
                     size {group:?}"
                );
            }
            if axis as u32 >= self.packet.dimensions() && grid[axis] != 1 {
                violation!("{name}: the grid {grid:?} has more dimensions than the packet's setup");
            }
        }
        if self.group_items() > metadata.max_group_size.into() {
            let limit = metadata.max_group_size;
            violation!("{name}: the group size {group:?} exceeds max_flat_workgroup_size {limit}");
        }
    }

    fn check_segments(&self) {
        let Kernel { name, lds_bytes, private_bytes, dynamic_stack, .. } = &*self.kernel;
        let (lds, private) = (self.packet.lds_bytes(), self.packet.private_bytes());
        if lds < *lds_bytes {
            violation!("{name}: the packet gives {lds} bytes of LDS, below the static {lds_bytes}");
        }
        if private < *private_bytes {
            violation!("{name}: the packet gives {private} private bytes, below {private_bytes}");
        }
        if *dynamic_stack && private == *private_bytes {
            violation!("{name} has a dynamic stack, but the packet gives it no room");
        }
    }

    fn record_arguments(&mut self, memory: &Memory) {
        let Kernel { name, gpu, metadata, .. } = &*self.kernel;
        if metadata.kernarg_bytes == 0 {
            return;
        }
        let address = self.packet.kernarg();
        if !memory.find(address).is_some_and(|region| region.pool.grain == Grain::Kernarg) {
            violation!("{name}: its arguments at {address:#x} are not in the kernarg pool");
        }
        let region = memory.span(address, metadata.kernarg_bytes.into(), "a kernarg segment");
        if !region.gpus.contains(*gpu) {
            violation!("{name}: GPU {gpu} has no access grant for its arguments");
        }
        if !address.is_multiple_of(16) {
            violation!("{name}: its arguments at {address:#x} are not aligned to 16 bytes");
        }
        let bytes = self.current_arguments(region).to_vec();
        metadata.hidden.iter().for_each(|argument| self.check_hidden(argument, &bytes));
        self.arguments = Some((region.clone(), bytes));
    }

    fn current_arguments<'a>(&self, region: &'a Region) -> &'a [u8] {
        let size = self.kernel.metadata.kernarg_bytes as usize;
        // SAFETY: `record_arguments` checked that the segment lies in the region.
        unsafe { std::slice::from_raw_parts(region.backing_of(self.packet.kernarg()), size) }
    }

    fn check_hidden(&self, HiddenArgument { kind, offset, size }: &HiddenArgument, bytes: &[u8]) {
        let Some(field) = bytes.get(*offset..offset + size) else { return };
        let actual = field.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
        let (grid, group) = (self.packet.grid(), self.packet.group_size());
        let on_axis = ["_x", "_y", "_z"].into_iter().enumerate();
        let on_axis =
            on_axis.filter_map(|(axis, end)| Some((kind.strip_suffix(end)?, axis))).next();
        let expected = match on_axis.unwrap_or((kind, 0)) {
            ("block_count", axis) => grid[axis] / group[axis],
            ("group_size", axis) => group[axis],
            ("remainder", axis) => grid[axis] % group[axis],
            ("global_offset", _) => 0,
            ("grid_dims", _) => self.packet.dimensions(),
            _ => return,
        };
        if actual != expected.into() {
            let name = &self.kernel.name;
            violation!("{name}: the hidden argument {kind} is {actual}, but should be {expected}");
        }
    }

    pub(super) fn check_arguments_unchanged(&self) {
        if let Some((region, published)) = &self.arguments
            && self.current_arguments(region) != published
        {
            violation!("{}: its kernel arguments changed before it completed", self.kernel.name);
        }
    }

    pub(crate) fn arguments_are_in(&self, base: u64) -> bool {
        self.arguments.as_ref().is_some_and(|(region, _)| region.base == base)
    }
}
