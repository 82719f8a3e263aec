//! The back end's entry points: listing the GPUs, opening one, and the methods of an open device.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::time::Duration;

use offramp_core::hal::{
    Address, Backend, Device, DeviceInfo, MemoryKind, Module, NativeHandles, Queue, QueueModel,
    Signal, check,
};
use offramp_core::image::Image;
use offramp_core::{Result, Settings, error};

use crate::code::AmdModule;
use crate::device::AmdDevice;
use crate::queue::AmdQueue;
use crate::signal::AmdSignal;
use crate::system::System;
use crate::topology::Gpu;

/// The AMD GPUs of this machine.
pub struct Amdgpu {
    system: &'static System,
    devices: Vec<DeviceInfo>,
    settings: Settings,
}

impl Amdgpu {
    /// Loads and starts the HSA runtime, and lists its GPUs. It prints nothing.
    ///
    /// If there is no library, no driver or no GPU, the error is
    /// [`Unavailable`](offramp_core::ErrorKind::Unavailable) and says which is missing. A GPU that
    /// is present but cannot be used gives another kind of error. That happens if the user lacks
    /// the rights, or if ROCm is too old for the GPU.
    pub fn discover(settings: &Settings) -> Result<Self> {
        let system = System::get()?;
        let devices = system.gpus.iter().map(|state| describe(&state.gpu, settings)).collect();
        Ok(Self { system, devices, settings: settings.clone() })
    }
}

// SAFETY: a device is opened with the description that is listed for it.
unsafe impl Backend for Amdgpu {
    fn name(&self) -> &'static str {
        "amdgpu"
    }

    fn devices(&self) -> &[DeviceInfo] {
        &self.devices
    }

    fn open(&self, index: usize) -> Result<Box<dyn Device>> {
        let count = self.devices.len();
        let (state, info) = (self.system.gpus.get(index).zip(self.devices.get(index)))
            .ok_or_else(|| error!(InvalidArgument, "there is no AMD GPU {index}, only {count}"))?;
        Ok(Box::new(AmdDevice::open(self.system, state, info.clone(), &self.settings)?))
    }
}

// SAFETY: the properties, memory and pins are those that the HSA runtime gives.
unsafe impl Device for AmdDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, kind: MemoryKind, size: usize) -> Result<Address> {
        self.tracker.check()?;
        self.memory.allocate(kind, size)
    }

    unsafe fn free(&self, _: MemoryKind, address: Address, _: usize) -> Result<()> {
        // SAFETY: the caller promises that this is an allocation which no work uses. After a fault
        // the GPU might use it all the same, so it is leaked.
        if self.tracker.has_failed() { Ok(()) } else { unsafe { self.memory.free(address) } }
    }

    unsafe fn load(&self, image: &Image<'_>) -> Result<Box<dyn Module>> {
        self.tracker.check()?;
        check::image(&self.info, image)?;
        Ok(Box::new(AmdModule::load(self, image)?))
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        self.tracker.check()?;
        Ok(Box::new(AmdQueue::new(self)?))
    }

    fn create_signal(&self) -> Result<Box<dyn Signal>> {
        Ok(Box::new(AmdSignal::new(&self.tracker)?))
    }

    fn create_timed_signal(&self) -> Result<Box<dyn Signal>> {
        self.tracker.check()?;
        Ok(Box::new(AmdSignal::new_timed(&self.tracker)?))
    }

    unsafe fn pin(&self, host: *mut u8, size: usize) -> Result<Address> {
        self.tracker.check()?;
        // SAFETY: the caller keeps the range allocated until it is unpinned.
        unsafe { self.pins.pin(host, size) }
    }

    unsafe fn unpin(&self, host: *mut u8) -> Result<()> {
        // SAFETY: the caller promises that no unfinished work uses the range.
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
        // SAFETY: `Pins::while_pinned` has the same contract as this method.
        unsafe { self.pins.while_pinned(host, size, copy) }
    }

    fn may_have_foreign_work(&self) -> bool {
        !matches!(self.hip.runtime(), Ok(None))
    }

    fn wait_for_foreign_work(&self) -> Result<()> {
        // After a fault, HIP's work may never finish, so do not wait for it.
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

/// Combines a GPU's properties with the settings.
fn describe(gpu: &Gpu, settings: &Settings) -> DeviceInfo {
    let mut info = gpu.info.clone();
    info.queues = QueueModel::Shared {
        limit: settings.amdgpu_queues.min(gpu.max_queues).max(1) as usize,
        track_busy: settings.amdgpu_busy_tracking,
    };
    info.default_groups =
        info.compute_units.saturating_mul(settings.amdgpu_teams_per_unit).min(info.max_groups[0]);
    info.prefers_zero_copy |= info.unified_memory && settings.apu_maps;
    info.synchronous_copy_bytes = settings.amdgpu_max_async_copy;
    info.initial_signals = settings.amdgpu_initial_signals as usize;
    info.spin = settings.amdgpu_busy_wait.map(|time| Duration::from_micros(time.into()));
    info
}
