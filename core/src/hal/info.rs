//! What a device says about itself.

use alloc::string::String;
use core::time::Duration;

use crate::image::Target;

/// How a device's queues order their commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QueueModel {
    /// A command has finished when `submit` returns, and the host can address device memory.
    Immediate,
    /// A queue runs its commands in order and is cheap, so each stream has its own.
    InOrder,
    /// Queues are few and order nothing. Streams share them, and chain their commands by signals:
    /// each has a `done`, and its predecessor's among its `after`.
    Shared {
        /// The most queues to make.
        limit: usize,
        /// Prefer idle queues; otherwise take turns.
        track_busy: bool,
    },
}

/// A device's properties and limits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product name.
    pub name: String,
    /// Tells it from every other device of the machine, across runs.
    pub uid: String,
    /// The code that it runs.
    pub target: Target,
    /// Its memory in bytes.
    pub memory_bytes: u64,
    /// Multiprocessors or compute units.
    pub compute_units: u32,
    /// The most warps or wavefronts resident on one unit.
    pub waves_per_unit: u32,
    /// Threads in a warp or wavefront.
    pub wave_size: u32,
    /// The most threads in a group.
    pub max_threads: u32,
    /// The most groups in each dimension of a launch, whatever the group's size.
    pub max_groups: [u32; 3],
    /// The most shared memory for a group, in bytes.
    pub max_shared_bytes: u32,
    /// Threads in a group where the program leaves it open.
    pub default_threads: u32,
    /// Groups in a launch where neither the program nor the kernel's occupancy says.
    pub default_groups: u32,
    /// The rate of the clock that kernels read.
    pub clock_hz: u64,
    /// Kernels can use ordinary host memory.
    pub unified_memory: bool,
    /// Ordinary host memory is as good as the device's, so that mapping need not copy.
    pub prefers_zero_copy: bool,
    /// How its queues behave.
    pub queues: QueueModel,
    /// The longest pitch of [`CopyRows`](super::Command::CopyRows); zero without that command.
    pub max_pitch: usize,
    /// It takes [`Fill`](super::Command::Fill).
    pub fills: bool,
    /// Copies of unpinned memory from this size up are synchronous.
    pub synchronous_copy_bytes: usize,
    /// Signals to make when the device starts.
    pub initial_signals: usize,
    /// How long a wait polls before it sleeps, if not the `OFFRAMP_SPIN_MICROSECONDS` setting.
    pub spin: Option<Duration>,
}

impl DeviceInfo {
    /// A device that runs one thread and has no optional ability. Set the other fields after.
    pub fn new(name: impl Into<String>, target: Target, queues: QueueModel) -> Self {
        let name = name.into();
        Self {
            uid: name.clone(),
            name,
            target,
            memory_bytes: 0,
            compute_units: 1,
            waves_per_unit: 1,
            wave_size: 1,
            max_threads: 1,
            max_groups: [1; 3],
            max_shared_bytes: 0,
            default_threads: 1,
            default_groups: 1,
            clock_hz: 1_000_000_000,
            unified_memory: false,
            prefers_zero_copy: false,
            queues,
            max_pitch: 0,
            fills: false,
            synchronous_copy_bytes: 1 << 20,
            initial_signals: 0,
            spin: None,
        }
    }

    /// The most warps or wavefronts resident on the whole device.
    pub fn resident_waves(&self) -> u64 {
        u64::from(self.compute_units) * u64::from(self.waves_per_unit)
    }
}
