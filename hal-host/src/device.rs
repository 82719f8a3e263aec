//! A host device, and its queue, which runs each command before `submit` returns.

use std::any::Any;
use std::ptr;
use std::sync::Arc;

use offramp_core::hal::{
    Address, Command, Device, DeviceInfo, Launch, MemoryKind, Module, Queue, Signal, check,
};
use offramp_core::image::Image;
use offramp_core::memory::{Lock, PinTable};
use offramp_core::sync::Mutex;
use offramp_core::{Result, error};

use crate::module::{HostKernel, HostModule};
use crate::{Placement, Workers, call, memory};

/// Each device has a table of pins to itself, so a table has only one owner.
const PIN_OWNER: usize = 0;

/// An open host device.
pub(crate) struct HostDevice {
    pub(crate) info: DeviceInfo,
    pub(crate) queue: HostQueue,
    /// Host memory needs no pinning. Pins are counted all the same, so that a wrong pin or unpin
    /// fails here as it would on a GPU.
    pub(crate) pins: Mutex<PinTable<()>>,
}

// SAFETY: each allocation is host memory of its own, which commands reach at the same address.
unsafe impl Device for HostDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, _: MemoryKind, size: usize) -> Result<Address> {
        let installed = self.info.memory_bytes;
        // Linux may grant more memory than the machine has, and kill the process when it is
        // touched.
        (size as u64 <= installed).then(|| memory::allocate(size)).flatten().ok_or_else(|| {
            error!(OutOfMemory, "the host cannot spare {size} of its {installed} bytes of memory")
        })
    }

    unsafe fn free(&self, _: MemoryKind, address: Address, size: usize) -> Result<()> {
        // SAFETY: the caller promises that this is an allocation of this size, which nothing uses.
        unsafe { memory::free(address, size) };
        Ok(())
    }

    unsafe fn load(&self, image: &Image<'_>) -> Result<Box<dyn Module>> {
        check::image(&self.info, image)?;
        // SAFETY: the caller trusts the image.
        Ok(Box::new(unsafe { HostModule::load(image) }?))
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(self.queue.clone()))
    }

    fn create_signal(&self) -> Result<Box<dyn Signal>> {
        Ok(Box::new(AlwaysComplete))
    }

    unsafe fn pin(&self, host: *mut u8, size: usize) -> Result<Address> {
        let start = host.addr();
        let lock = |_| Ok(Lock { host: start..start + size, device: host as Address, state: () });
        self.pins.lock().pin(PIN_OWNER, start, size, lock)
    }

    unsafe fn unpin(&self, host: *mut u8) -> Result<()> {
        self.pins.lock().unpin(PIN_OWNER, host.addr()).map(drop)
    }

    fn pinned_address(&self, host: *const u8, _: usize) -> Option<Address> {
        Some(host as Address)
    }

    fn reaches(&self, peer: &dyn Device) -> bool {
        (peer as &dyn Any).is::<Self>()
    }
}

/// The host's signal. A command has finished before anyone can poll for it.
struct AlwaysComplete;

// SAFETY: a command has finished before its signal can be polled.
unsafe impl Signal for AlwaysComplete {
    fn poll(&self) -> Result<bool> {
        Ok(true)
    }
}

/// The host's queue. It has no changing state, so any number of threads can submit at once.
#[derive(Clone)]
pub(crate) struct HostQueue {
    pub(crate) workers: Arc<Workers>,
    pub(crate) placement: Option<Arc<dyn Placement>>,
}

impl HostQueue {
    /// Runs a kernel, on the thread that the placement chooses.
    ///
    /// # Safety
    /// The kernel is sound with the arguments given.
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        let kernel: &HostKernel = (launch.kernel as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| error!(InvalidArgument, "the kernel is not one of a host device"))?;
        // SAFETY: the caller vouches for the arguments, and the kernel keeps its image loaded.
        let run = || unsafe { call::call(kernel.entry, launch.arguments) };
        match &self.placement {
            Some(placement) if !kernel.self_contained => placement.run(&run, &self.workers),
            _ => {
                run();
                Ok(())
            }
        }
    }
}

// SAFETY: each command has finished when `submit` returns.
unsafe impl Queue for HostQueue {
    unsafe fn submit(
        &self,
        command: &Command<'_>,
        _: &[&dyn Signal],
        _: Option<&dyn Signal>,
    ) -> Result<()> {
        match *command {
            Command::Marker => Ok(()),
            // SAFETY: the caller of `submit` promises that the kernel is sound with its arguments.
            Command::Launch(launch) => unsafe { self.launch(launch) },
            Command::Copy { to, from, size, .. } | Command::CopyFromPeer { to, from, size, .. } => {
                // SAFETY: the caller keeps both ranges valid, and every host device's memory is in
                // this process.
                unsafe { ptr::copy(from as *const u8, to as *mut u8, size) };
                Ok(())
            }
            _ => Err(error!(Unsupported, "a host device does not take this command")),
        }
    }
}
