//! The state of an open device. Its `Device` methods are in `backend.rs`.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::Any;

use hsa_sys::{Agent, AgentInfo};
use offramp_core::hal::{Address, Device, DeviceInfo};
use offramp_core::platform::{self, Level};
use offramp_core::{Result, Settings, error};

use crate::hip::HipWork;
use crate::memory::Memory;
use crate::pins::Pins;
use crate::system::{GpuState, System};
use crate::topology::Gpu;
use crate::tracker::Tracker;

/// An open AMD GPU.
pub(crate) struct AmdDevice {
    pub(crate) state: &'static GpuState,
    pub(crate) info: DeviceInfo,
    pub(crate) memory: Memory,
    pub(crate) pins: Pins,
    pub(crate) hip: HipWork,
    pub(crate) tracker: Arc<Tracker>,
    /// The number of packets that each queue holds.
    pub(crate) queue_size: u32,
    pub(crate) stack_size: Option<usize>,
    /// The profiler is on. A GPU may read a queue's properties only when it first runs the queue,
    /// so timing is then enabled before the first packet.
    pub(crate) expects_timing: bool,
}

/// The queue size from the settings, rounded up to a power of two and kept within the GPU's limits.
fn queue_size(gpu: &Gpu, settings: &Settings) -> u32 {
    static WARNING: spin::Once = spin::Once::new();
    let wanted = settings.amdgpu_queue_size;
    let min = *gpu.queue_sizes.start();
    let max = *gpu.queue_sizes.end();
    let size = wanted.checked_next_power_of_two().unwrap_or(max).max(min).min(max);
    if size != wanted {
        let message = format_args!(
            "LIBOMPTARGET_AMDGPU_HSA_QUEUE_SIZE={wanted} is not a power of two from {min} to \
             {max}; using {size}"
        );
        WARNING.call_once(|| platform::current().log(Level::Warning, message));
    }
    size
}

impl AmdDevice {
    pub(crate) fn open(
        system: &'static System,
        state: &'static GpuState,
        info: DeviceInfo,
        settings: &Settings,
    ) -> Result<Self> {
        let GpuState { gpu, faults, .. } = state;
        let hsa = &system.hsa;
        system.register_event_handler()?;
        let tracker = Arc::new(Tracker::new(hsa, gpu, faults, system.ticks_per_second));
        tracker.check()?;
        let agents: Vec<_> = system.gpus.iter().map(|state| state.gpu.agent).collect();
        let number = |what| hsa.agent_info(gpu.agent, what);
        Ok(Self {
            state,
            info,
            memory: Memory::new(hsa, gpu, &agents)?,
            pins: Pins { hsa, gpu, faults },
            hip: HipWork::new(number(AgentInfo::DOMAIN)?, number(AgentInfo::BDFID)?),
            tracker,
            queue_size: queue_size(gpu, settings),
            stack_size: settings.stack_size,
            expects_timing: settings.is_profiling(),
        })
    }

    /// Returns `device` if it is an AMD GPU whose memory `agent` can be given access to.
    pub(crate) fn if_reachable_by(device: &dyn Device, agent: Agent) -> Option<&Self> {
        (device as &dyn Any).downcast_ref::<Self>().filter(|it| it.memory.is_reachable_by(agent))
    }

    /// Makes sure that `agent` can read the memory of `owner` at the address `at`.
    pub(crate) fn grant_peer_access(owner: &dyn Device, at: Address, agent: Agent) -> Result<()> {
        let owner = Self::if_reachable_by(owner, agent).ok_or_else(|| {
            error!(Unsupported, "this GPU cannot reach the memory of {}", owner.info().name)
        })?;
        owner.tracker.check()?;
        owner.memory.grant_to_peers(at)
    }
}
