//! A device with its pools.

use alloc::boxed::Box;
use alloc::sync::Arc;

use crate::hal::{Device, DeviceInfo, QueueModel};
use crate::memory::pool::{Allocation, Pool};
use crate::stream::{DirectStream, Stream, StreamPool};
use crate::{Result, Settings, error};

const LARGEST_ALIGNMENT: usize = 64 << 10;

/// A started device, with pools of memory, streams, signals and staging buffers.
pub struct Context {
    streams: Streams,
    memory: Arc<Pool>,
    device: Arc<dyn Device>,
}

enum Streams {
    Direct(DirectStream),
    Staged(Arc<StreamPool>),
}

impl Context {
    /// Wraps `device` and makes its first queue.
    pub fn new(device: Box<dyn Device>, settings: &Settings) -> Result<Self> {
        let device: Arc<dyn Device> = device.into();
        let streams = match device.info().queues {
            QueueModel::Immediate => Streams::Direct(DirectStream::new(&device, settings)?),
            _ => Streams::Staged(Arc::new(StreamPool::new(&device, settings)?)),
        };
        Ok(Self { streams, memory: Pool::new(&device, settings), device })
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
            Streams::Staged(pool) => Box::new(self.retrying(|| pool.stream())?),
        })
    }

    /// Allocates device memory at a multiple of `align`, a power of two up to
    /// 64 KiB. Exhaustion is reported only after the pool has given back all that it can.
    ///
    /// Above [`LARGEST_SHARED_ALLOCATION`](crate::LARGEST_SHARED_ALLOCATION), the memory begins an
    /// allocation of the driver's, unless `align` is more than the driver itself
    /// [keeps](crate::hal::ALLOCATION_ALIGNMENT).
    pub fn allocate(&self, size: usize, align: usize) -> Result<Allocation> {
        if !align.is_power_of_two() || align > LARGEST_ALIGNMENT {
            return Err(error!(InvalidArgument, "{align} is not a power of two up to 65536"));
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

    /// As [`release`](Self::release), for memory whose address the program may know. The program
    /// can still have work of its own queued on it, which a vendor's own `free` would wait for. So
    /// the memory is reused only after the next [`wait_for_foreign_work`](Self::wait_for_foreign_work),
    /// which this calls once much memory is waiting.
    ///
    /// # Safety
    /// It came from this context, and no unfinished work of a stream uses it.
    pub unsafe fn release_exposed(&self, allocation: Allocation) {
        // SAFETY: the caller's promise, and without foreign work nothing else can be using it.
        unsafe {
            if !self.device.may_have_foreign_work() {
                self.memory.release(allocation);
            } else if self.memory.defer(allocation) {
                self.memory.release_deferred();
            }
        }
    }

    /// If [handle_given_out](Self::release_exposed) memory is waiting, waits for the program's own work on
    /// the device and makes that memory available again.
    pub fn wait_for_foreign_work(&self) {
        self.memory.release_deferred();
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

    /// Runs `work`, and again if it ran out of memory while the pool had some to give back.
    pub fn retrying<T>(&self, work: impl FnMut() -> Result<T>) -> Result<T> {
        self.memory.retrying(work)
    }

    /// Stops the thread that gives unused memory back, before the driver shuts down. False if the
    /// thread is in a driver call, and has to be asked again.
    pub fn stop_trimming(&self) -> bool {
        self.memory.stop_timer()
    }
}
