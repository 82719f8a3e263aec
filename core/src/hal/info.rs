//! A device's description of itself.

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
    /// The device has few queues, and they do not order their commands. Streams share the queues,
    /// and order their commands with signals: each command has a `done` signal, and waits for that
    /// of the command before it.
    Shared {
        /// The most queues to make.
        limit: usize,
        /// Give a stream the least used queue. If false, the queues take turns.
        track_busy: bool,
    },
}

/// A device's properties and limits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product name.
    pub name: String,
    /// An identifier that differs from that of every other device in the machine, and is the same
    /// in each run.
    pub uid: String,
    /// The processor that code for this device is built for.
    pub target: Target,
    /// The size of its memory, in bytes.
    pub memory_bytes: u64,
    /// The number of multiprocessors or compute units.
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
    /// The threads in a group, if the program does not choose.
    pub default_threads: u32,
    /// The groups in a launch, if the program does not choose and the kernel's occupancy is not
    /// known.
    pub default_groups: u32,
    /// The rate of the clock that kernels read.
    pub clock_hz: u64,
    /// Kernels can use ordinary host memory.
    pub unified_memory: bool,
    /// Kernels use ordinary host memory as fast as the device's own, so mapping need not copy.
    pub prefers_zero_copy: bool,
    /// How its queues order their commands.
    pub queues: QueueModel,
    /// The longest pitch that [`CopyRows`](super::Command::CopyRows) takes, or zero if the device
    /// does not have that command.
    pub max_pitch: usize,
    /// The device takes the [`Fill`](super::Command::Fill) command.
    pub fills: bool,
    /// The device takes the [`Scatter`](super::Command::Scatter) command.
    pub scatters: bool,
    /// Only one process at a time may open the device.
    pub is_exclusive: bool,
    /// Copies of unpinned memory from this size up are synchronous.
    pub synchronous_copy_bytes: usize,
    /// How many signals to make when the device starts.
    pub initial_signals: usize,
    /// How long a wait polls before it sleeps. `None` uses the `OFFRAMP_SPIN_MICROSECONDS` setting.
    pub spin: Option<Duration>,
}

impl DeviceInfo {
    /// Describes a device that runs one thread and has no optional feature. Set the other fields
    /// afterwards.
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
            scatters: false,
            is_exclusive: false,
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
