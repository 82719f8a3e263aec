//! A started GPU.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::any::Any;

use hsa_sys::{Agent, AgentInfo};
use offramp_core::hal::{
    Address, Device, DeviceInfo, MemoryKind, Module, NativeHandles, Queue, Signal,
};
use offramp_core::image::Image;
use offramp_core::platform::{self, Level};
use offramp_core::{Result, Settings, error};

use crate::code::AmdModule;
use crate::fault;
use crate::hip::HipWork;
use crate::memory::Memory;
use crate::pins::Pins;
use crate::queue::AmdQueue;
use crate::signal::Tracker;
use crate::topology::{Gpu, System};

pub(crate) struct AmdDevice {
    info: DeviceInfo,
    memory: Memory,
    pins: Pins,
    hip: HipWork,
    tracker: Arc<Tracker>,
    queue_size: u32,
    stack_size: Option<usize>,
}

/// The size that HSA takes which is nearest to the setting.
fn queue_size(gpu: &Gpu, settings: &Settings) -> u32 {
    static WARNING: spin::Once = spin::Once::new();
    let (wanted, min, max) =
        (settings.amdgpu_queue_size, *gpu.queue_sizes.start(), *gpu.queue_sizes.end());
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
        gpu: &'static Gpu,
        info: DeviceInfo,
        settings: &Settings,
    ) -> Result<Self> {
        fault::register_event_handler(system)?;
        let tracker = Arc::new(Tracker::new(system, gpu));
        tracker.check()?;
        let memory = Memory::new(system, gpu)?;
        let pins = Pins::new(&system.hsa, gpu);
        let number = |what| system.hsa.agent_info(gpu.agent, what);
        let hip = HipWork::new(number(AgentInfo::DOMAIN)?, number(AgentInfo::BDFID)?);
        let (queue_size, stack_size) = (queue_size(gpu, settings), settings.stack_size);
        Ok(Self { info, memory, pins, hip, tracker, queue_size, stack_size })
    }

    /// `device`, if it is an AMD GPU whose memory `agent` can use.
    fn if_reachable_by(device: &dyn Device, agent: Agent) -> Option<&Self> {
        (device as &dyn Any).downcast_ref::<Self>().filter(|it| it.memory.is_reachable_by(agent))
    }

    /// Lets `agent` read `owner`'s memory at `address`.
    pub(crate) fn grant_peer_access(
        owner: &dyn Device,
        address: Address,
        agent: Agent,
    ) -> Result<()> {
        let owner = Self::if_reachable_by(owner, agent).ok_or_else(|| {
            error!(Unsupported, "this GPU cannot reach the memory of {}", owner.info().name)
        })?;
        owner.tracker.check()?;
        owner.memory.grant_to_peers(address)
    }
}

impl Device for AmdDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, kind: MemoryKind, size: usize) -> Result<Address> {
        self.tracker.check()?;
        self.memory.allocate(kind, size)
    }

    unsafe fn free(&self, _: MemoryKind, address: Address, _: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        if self.tracker.has_failed() { Ok(()) } else { unsafe { self.memory.free(address) } }
    }

    fn load(&self, image: &Image<'_>) -> Result<Box<dyn Module>> {
        Ok(Box::new(AmdModule::load(&self.tracker, image, self.stack_size)?))
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        self.tracker.check()?;
        Ok(Box::new(AmdQueue::new(&self.tracker, self.queue_size)?))
    }

    fn create_signal(&self) -> Result<Box<dyn Signal>> {
        Ok(Box::new(self.tracker.signal()?))
    }

    unsafe fn pin(&self, host: *mut u8, size: usize) -> Result<Address> {
        self.tracker.check()?;
        // SAFETY: the caller's promise.
        unsafe { self.pins.pin(host, size) }
    }

    unsafe fn unpin(&self, host: *mut u8) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.pins.unpin(host) }
    }

    fn pinned_address(&self, host: *const u8, size: usize) -> Option<Address> {
        self.pins.pinned_address(host, size)
    }

    unsafe fn while_pinned(
        &self,
        host: *mut u8,
        size: usize,
        copy: &mut dyn FnMut(Address) -> Result<()>,
    ) -> Option<Result<()>> {
        // SAFETY: the caller's promise.
        unsafe { self.pins.while_pinned(host, size, copy) }
    }

    fn may_have_foreign_work(&self) -> bool {
        !matches!(self.hip.runtime(), Ok(None))
    }

    fn wait_for_foreign_work(&self) -> Result<()> {
        // After a fault HIP's work may never finish.
        self.tracker.check()?;
        self.hip.wait()
    }

    fn reaches(&self, peer: &dyn Device) -> bool {
        Self::if_reachable_by(peer, self.tracker.gpu.agent).is_some()
    }

    fn native(&self) -> NativeHandles {
        let mut handles = NativeHandles::default();
        handles.device = self.tracker.gpu.agent.handle as usize;
        handles
    }
}
