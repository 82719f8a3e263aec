//! A started GPU.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::any::Any;

use hsa_sys::Agent;
use offramp_core::hal::{
    Address, Device, DeviceInfo, MemoryKind, Module, NativeHandles, Queue, Signal,
};
use offramp_core::image::Image;
use offramp_core::{Result, Settings, error};

use crate::code::AmdModule;
use crate::fault;
use crate::memory::Memory;
use crate::pins::Pins;
use crate::queue::AmdQueue;
use crate::signal::Tracker;
use crate::topology::{Gpu, System};

pub(crate) struct AmdDevice {
    info: DeviceInfo,
    memory: Memory,
    pins: Pins,
    tracker: Arc<Tracker>,
    queue_size: u32,
    stack_size: Option<usize>,
}

impl AmdDevice {
    pub(crate) fn open(
        system: &'static System,
        gpu: &'static Gpu,
        info: DeviceInfo,
        settings: &Settings,
    ) -> Result<Self> {
        let (least, most) = gpu.queue_sizes.clone().into_inner();
        let queue_size = settings.amdgpu_queue_size.min(most).max(least).next_power_of_two();
        fault::watch(system, gpu)?;
        let tracker = Arc::new(Tracker::new(system, gpu));
        tracker.check()?;
        let memory = Memory::new(system, gpu)?;
        let pins = Pins::new(&system.hsa, gpu);
        Ok(Self { info, memory, pins, tracker, queue_size, stack_size: settings.stack_size })
    }

    /// `device`, if it is an AMD GPU whose memory `agent` can use.
    fn open_to(device: &dyn Device, agent: Agent) -> Option<&Self> {
        (device as &dyn Any).downcast_ref::<Self>().filter(|it| it.memory.can_open_to(agent))
    }

    /// Lets `agent` read `owner`'s memory at `address`.
    pub(crate) fn lend(owner: &dyn Device, address: Address, agent: Agent) -> Result<()> {
        let owner = Self::open_to(owner, agent).ok_or_else(|| {
            error!(Unsupported, "this GPU cannot reach the memory of {}", owner.info().name)
        })?;
        owner.tracker.check()?;
        owner.memory.open_to_peers(address)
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

    fn reaches(&self, peer: &dyn Device) -> bool {
        Self::open_to(peer, self.tracker.gpu.agent).is_some()
    }

    fn native(&self) -> NativeHandles {
        let mut handles = NativeHandles::default();
        handles.device = self.tracker.gpu.agent.handle as usize;
        handles
    }
}
