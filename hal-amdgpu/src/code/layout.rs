//! Turns a launch into what the GPU needs: a checked shape, and the bytes of the kernel's
//! arguments.

use alloc::sync::Arc;

use hsa_sys::DispatchPacket;
use offramp_core::hal::check::{self, LaunchLimits};
use offramp_core::hal::{DeviceInfo, Launch};
use offramp_core::platform::{self, Level};
use offramp_core::{Error, Result, error};

use super::metadata::{Argument, ArgumentKind, KernelMetadata, Stack};
use crate::topology::DispatchLimits;

const DEFAULT_STACK: usize = 16 << 10;
/// The most private memory that ROCr gives one wave.
const MAX_WAVE_SCRATCH: u32 = 8_387_584;

/// What each launch of one kernel needs to know, worked out once from the kernel's metadata.
pub(crate) struct KernelLayout {
    pub(crate) name: Arc<str>,
    pub(crate) metadata: KernelMetadata,
    /// How many of the arguments are the kernel's own parameters. The others are hidden.
    parameters: usize,
    /// Each thread's private memory, which includes its stack.
    private_bytes: u32,
    /// The GPU's limits, narrowed to the kernel's largest group.
    pub(crate) limits: DispatchLimits,
}

impl KernelLayout {
    pub(super) fn new(
        name: &str,
        kernel: &KernelMetadata,
        limits: DispatchLimits,
        stack_size: Option<usize>,
    ) -> Result<Self> {
        let parameters = kernel.arguments.iter().filter(|it| it.kind == ArgumentKind::Parameter);
        if let Some(wide) = kernel.arguments.iter().find(|it| it.bytes.len() > size_of::<u64>()) {
            return Err(error!(
                Unsupported,
                "kernel {name} has a parameter of {} bytes; pass what is over 8 by pointer",
                wide.bytes.len()
            ));
        }
        if kernel.lds_bytes > limits.lds_bytes {
            return Err(error!(
                Unsupported,
                "kernel {name} uses more shared memory than the GPU has"
            ));
        }
        Ok(Self {
            name: name.into(),
            metadata: kernel.clone(),
            parameters: parameters.count(),
            private_bytes: private_bytes(name, kernel, stack_size)?,
            limits: limits.narrowed(kernel.max_threads),
        })
    }

    /// How many groups fit on the device, by their vector registers and shared memory. It is known
    /// only for gfx9, which includes every Instinct GPU.
    pub(super) fn resident_groups(
        &self,
        info: &DeviceInfo,
        threads: u32,
        shared: u32,
    ) -> Option<u32> {
        const SIMDS_PER_UNIT: u32 = 4;
        // Each SIMD has this many registers for a lane, and gives them out in blocks of this size.
        let (registers, block) = match info.target.processor.strip_prefix("gfx9")? {
            "0a" | "40" | "41" | "42" | "50" => (512, 8),
            _ => (256, 4),
        };
        let waves_per_simd = registers / self.metadata.registers?.max(1).next_multiple_of(block);
        let waves = (waves_per_simd * SIMDS_PER_UNIT).min(info.waves_per_unit);
        let by_waves = waves.checked_div(threads.div_ceil(self.metadata.wave_size))?;
        let by_memory = self.limits.lds_bytes.checked_div(self.metadata.lds_bytes + shared);
        Some(by_waves.min(by_memory.unwrap_or(u32::MAX)) * info.compute_units)
    }

    /// Checks a launch, and returns a packet with only its sizes filled in. The check matters,
    /// because a packet that is beyond the hardware's limits stops its queue for good.
    pub(crate) fn packet(&self, launch: &Launch<'_>) -> Result<DispatchPacket> {
        let Launch { groups, threads, shared_bytes, .. } = *launch;
        let given = launch.arguments.len();
        if given < self.parameters {
            let cause =
                error!(InvalidArgument, "it takes {}, not {given} arguments", self.parameters);
            return Err(self.add_name(cause));
        }
        let limits = LaunchLimits {
            groups: self.limits.max_groups(threads),
            threads: self.limits.threads,
            threads_by_dimension: [u32::MAX; 3],
            shared_bytes: self.limits.lds_bytes.saturating_sub(self.metadata.lds_bytes),
        };
        check::launch(launch, &limits).map_err(|cause| self.add_name(cause))?;
        let grid = [0, 1, 2].map(|axis| groups[axis] * threads[axis]);
        Ok(DispatchPacket {
            // This field holds the number of dimensions.
            setup: grid.iter().rposition(|&items| items > 1).map_or(1, |axis| axis as u16 + 1),
            workgroup_size_x: threads[0] as u16,
            workgroup_size_y: threads[1] as u16,
            workgroup_size_z: threads[2] as u16,
            grid_size_x: grid[0],
            grid_size_y: grid[1],
            grid_size_z: grid[2],
            private_segment_size: self.private_bytes,
            group_segment_size: self.metadata.lds_bytes + shared_bytes,
            ..DispatchPacket::default()
        })
    }

    #[cold]
    fn add_name(&self, cause: Error) -> Error {
        cause.context(format_args!("cannot launch kernel {}", self.name))
    }

    /// Writes the parameters and the hidden arguments into `segment`, which has
    /// [`argument_bytes`](KernelMetadata::argument_bytes) bytes.
    pub(crate) fn write_arguments(
        &self,
        segment: &mut [u8],
        launch: &Launch<'_>,
        packet: &DispatchPacket,
        queue: u64,
    ) {
        segment.fill(0);
        let mut parameters = launch.arguments.iter().copied();
        for Argument { kind, bytes } in &self.metadata.arguments {
            let value: u64 = match *kind {
                ArgumentKind::Parameter => parameters.next().unwrap_or_default(),
                ArgumentKind::Groups(axis) => launch.groups[axis].into(),
                ArgumentKind::Threads(axis) => launch.threads[axis].into(),
                ArgumentKind::Dimensions => packet.setup.into(),
                ArgumentKind::DynamicLds => launch.shared_bytes.into(),
                ArgumentKind::Queue => queue,
            };
            segment[bytes.clone()].copy_from_slice(&value.to_le_bytes()[..bytes.len()]);
        }
    }
}

/// The private memory for each thread. If the compiler could not tell how deep the kernel's stack
/// gets, this includes `LIBOMPTARGET_STACK_SIZE` or its default.
fn private_bytes(name: &str, kernel: &KernelMetadata, stack_size: Option<usize>) -> Result<u32> {
    let fixed = kernel.private_bytes as usize;
    let limit = MAX_WAVE_SCRATCH / kernel.wave_size;
    let stack = stack_size.unwrap_or(DEFAULT_STACK);
    let stack_bytes = stack.checked_next_multiple_of(16).unwrap_or(usize::MAX);
    let wanted = match kernel.stack {
        Stack::Fixed => fixed,
        Stack::Guessed => fixed.max(stack_bytes),
        Stack::Dynamic => fixed.saturating_add(stack_bytes),
    };
    match u32::try_from(wanted) {
        Ok(wanted) if wanted <= limit => Ok(wanted),
        _ if fixed > limit as usize => Err(error!(
            Unsupported,
            "kernel {name} has {fixed} bytes of local variables, and a thread gets at most {limit}"
        )),
        _ => {
            static WARNING: spin::Once = spin::Once::new();
            let message = format_args!(
                "LIBOMPTARGET_STACK_SIZE={stack} is more than a thread can have; kernel {name} \
                 gets {limit} bytes in all"
            );
            WARNING.call_once(|| platform::current().log(Level::Warning, message));
            Ok(limit)
        }
    }
}
