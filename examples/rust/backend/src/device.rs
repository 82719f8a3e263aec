//! The back end and its one device.

use std::alloc::{self, Layout};

use offramp_core::hal::{
    ALLOCATION_ALIGNMENT, Address, Backend, Device, DeviceInfo, MemoryKind, Module, Queue,
    QueueModel, Signal, check,
};
use offramp_core::image::{Image, Machine, Target};
use offramp_core::{Result, error};

use crate::module::SharedObject;
use crate::queue::{Flag, Worker};

const MEMORY_BYTES: usize = 1 << 30;

/// This one type is both the back end and its device.
#[derive(Clone)]
pub(crate) struct Threads(DeviceInfo);

impl Threads {
    pub(crate) fn new() -> Self {
        let target = Target::new(Machine::X86_64, "x86_64");
        let mut info = DeviceInfo::new("worker threads", target, QueueModel::InOrder);
        info.memory_bytes = MEMORY_BYTES as u64;
        // A launch calls the kernel once, whatever its shape, so these limits are arbitrary.
        info.max_threads = 1024;
        info.max_groups = [1024; 3];
        Self(info)
    }
}

// SAFETY: a device is opened with the description that is listed for it.
unsafe impl Backend for Threads {
    fn name(&self) -> &'static str {
        "threads"
    }

    fn devices(&self) -> &[DeviceInfo] {
        std::slice::from_ref(&self.0)
    }

    fn open(&self, index: usize) -> Result<Box<dyn Device>> {
        match index {
            0 => Ok(Box::new(self.clone())),
            _ => Err(error!(Unavailable, "there is no device {index}")),
        }
    }
}

fn layout(size: usize) -> Result<Layout> {
    let layout = Layout::from_size_align(size, ALLOCATION_ALIGNMENT).ok();
    let fitting = layout.filter(|_| (1..=MEMORY_BYTES).contains(&size));
    fitting.ok_or_else(|| error!(OutOfMemory, "the device has no block of {size} bytes"))
}

// SAFETY: each allocation is host memory of its own, which commands reach at the same address.
unsafe impl Device for Threads {
    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn allocate(&self, _: MemoryKind, size: usize) -> Result<Address> {
        // SAFETY: the size is not zero.
        match unsafe { alloc::alloc(layout(size)?) } as Address {
            0 => Err(error!(OutOfMemory, "the heap cannot spare {size} bytes")),
            address => Ok(address),
        }
    }

    unsafe fn free(&self, _: MemoryKind, address: Address, size: usize) -> Result<()> {
        // SAFETY: the caller promises that it was allocated with this size.
        unsafe { alloc::dealloc(address as *mut u8, layout(size)?) };
        Ok(())
    }

    unsafe fn load(&self, image: &Image<'_>) -> Result<Box<dyn Module>> {
        check::image(&self.0, image)?;
        // SAFETY: the caller trusts the image.
        Ok(Box::new(unsafe { SharedObject::load(image) }?))
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(Worker::start()?))
    }

    fn create_signal(&self) -> Result<Box<dyn Signal>> {
        Ok(Box::new(Flag::default()))
    }
}
