//! A device with its pools.

use alloc::boxed::Box;
use alloc::sync::Arc;

use crate::hal::{ALLOCATION_ALIGNMENT, Device, DeviceInfo, MemoryKind, QueueModel};
use crate::pool::{Allocation, Limits, Pool};
use crate::stream::{DirectStream, Plant, Stream};
use crate::{Result, Settings, error};

/// A started device, with pools of memory, streams, signals and staging buffers.
pub struct Context {
    streams: Streams,
    memory: Pool,
    device: Arc<dyn Device>,
}

enum Streams {
    Direct(DirectStream),
    Staged(Arc<Plant>),
}

impl Context {
    /// Wraps `device` and makes its first queue.
    pub fn new(device: Box<dyn Device>, settings: &Settings) -> Result<Self> {
        let device: Arc<dyn Device> = device.into();
        let share = usize::try_from(device.info().memory_bytes / 16).unwrap_or(usize::MAX);
        let idle = settings.pool_limit.unwrap_or(share.max(16 << 20));
        let largest = if idle == 0 { 0 } else { settings.pool_threshold.unwrap_or(idle) };
        let limits = Limits { largest, idle, total: usize::MAX };
        let streams = match device.info().queues {
            QueueModel::Immediate => Streams::Direct(DirectStream::new(&device, settings)?),
            _ => Streams::Staged(Arc::new(Plant::new(&device, settings)?)),
        };
        Ok(Self {
            streams,
            memory: Pool::new(Arc::clone(&device), MemoryKind::Device, limits),
            device,
        })
    }

    /// The device beneath.
    pub fn device(&self) -> &dyn Device {
        &*self.device
    }

    /// Its properties and limits.
    pub fn info(&self) -> &DeviceInfo {
        self.device.info()
    }

    /// Takes an idle stream. Dropping it waits for its work and returns it to the pool.
    pub fn stream(&self) -> Result<Box<dyn Stream>> {
        Ok(match &self.streams {
            Streams::Direct(stream) => Box::new(stream.clone()),
            Streams::Staged(plant) => Box::new(plant.stream()?),
        })
    }

    /// Allocates device memory at a multiple of `align`, a power of two up to
    /// [`ALLOCATION_ALIGNMENT`]. Exhaustion is reported only after the pool has given back all
    /// that it can.
    pub fn allocate(&self, size: usize, align: usize) -> Result<Allocation> {
        if !align.is_power_of_two() || align > ALLOCATION_ALIGNMENT {
            return Err(error!(InvalidArgument, "{align} is not a power of two up to 256"));
        }
        self.memory.allocate(size, align)
    }

    /// Makes device memory available again.
    ///
    /// # Safety
    /// It came from this context, and no unfinished work uses it.
    pub unsafe fn release(&self, allocation: Allocation) {
        // SAFETY: the caller's promise.
        unsafe { self.memory.release(allocation) }
    }

    /// Whether allocations are pooled. A user who turns the pool off wants each buffer on its own,
    /// where a memory checker can see its bounds.
    pub fn pools_memory(&self) -> bool {
        self.memory.is_on()
    }

    /// Gives unused device memory back to the driver. Returns whether there was any.
    pub fn trim(&self) -> bool {
        self.memory.trim()
    }
}
