//! A started device, together with the pools that make it fast to use.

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
    /// Wraps `device`, and makes the first queues and signals that the settings ask for.
    pub fn new(device: Box<dyn Device>, settings: &Settings) -> Result<Self> {
        let device: Arc<dyn Device> = device.into();
        let streams = match device.info().queues {
            QueueModel::Immediate => Streams::Direct(DirectStream::new(&device, settings)?),
            _ => Streams::Staged(Arc::new(StreamPool::new(&device, settings)?)),
        };
        Ok(Self { streams, memory: Pool::new(&device, settings), device })
    }

    /// Does now what would otherwise slow down the first copies: it pins staging memory, starts the
    /// threads that share a large copy, and has the driver set up its copy engines.
    #[doc(hidden)]
    pub fn prepare_copies(&self) -> Result<()> {
        let Streams::Staged(pool) = &self.streams else { return Ok(()) };
        let word = self.allocate(size_of::<u64>(), align_of::<u64>())?;
        // SAFETY: nothing else has the word. It is released only if all its copies have finished.
        unsafe { pool.prepare(word.address()).map(|()| self.release(word)) }
    }

    /// The back end's device.
    pub fn device(&self) -> &dyn Device {
        &*self.device
    }

    /// The device's properties and limits.
    pub fn info(&self) -> &DeviceInfo {
        self.device.info()
    }

    /// Takes an idle stream. Dropping the stream waits for its work and returns it to the pool.
    pub fn stream(&self) -> Result<Box<dyn Stream>> {
        Ok(match &self.streams {
            Streams::Direct(stream) => Box::new(stream.clone()),
            Streams::Staged(pool) => Box::new(self.retrying(|| pool.stream())?),
        })
    }

    /// Allocates device memory at a multiple of `align`, which is a power of two up to 64 KiB. It
    /// reports that memory has run out only after the pool has given back all that it can.
    ///
    /// An allocation of more than 8 KiB starts at the beginning of an allocation of the driver's,
    /// unless `align` is more than the driver [guarantees](crate::hal::ALLOCATION_ALIGNMENT).
    pub fn allocate(&self, size: usize, align: usize) -> Result<Allocation> {
        if !align.is_power_of_two() || align > LARGEST_ALIGNMENT {
            return Err(error!(InvalidArgument, "{align} is not a power of two up to 65536"));
        }
        self.memory.allocate(size, align)
    }

    /// Makes device memory available again.
    ///
    /// # Safety
    /// The allocation came from this context, and no unfinished work uses it.
    pub unsafe fn release(&self, allocation: Allocation) {
        // SAFETY: the caller's promise.
        unsafe { self.memory.release(allocation) }
    }

    /// As [`release`](Self::release), for memory whose address the program may know.
    ///
    /// The program may have queued its own CUDA or HIP work on that memory, and the vendor's `free`
    /// would wait for such *foreign work*. So the memory is reused only after the next
    /// [`wait_for_foreign_work`](Self::wait_for_foreign_work). This function waits too, once much
    /// memory has piled up.
    ///
    /// # Safety
    /// The allocation came from this context, and no unfinished work of a stream uses it.
    #[doc(hidden)]
    pub unsafe fn release_exposed(&self, allocation: Allocation) {
        // SAFETY: no stream uses the memory, and it is released at once only if there is no foreign
        // work.
        unsafe {
            if !self.device.may_have_foreign_work() {
                self.memory.release(allocation);
            } else if self.memory.defer(allocation) {
                self.memory.release_deferred();
            }
        }
    }

    /// If any [exposed](Self::release_exposed) memory has been released, waits for the program's
    /// own work on the device and makes that memory available again.
    #[doc(hidden)]
    pub fn wait_for_foreign_work(&self) {
        self.memory.release_deferred();
    }

    /// Whether allocations are pooled. If not, callers should not pack buffers together either: a
    /// user turns the pool off so that a memory checker can see each buffer's bounds.
    #[doc(hidden)]
    pub fn pools_memory(&self) -> bool {
        self.memory.is_on()
    }

    /// Gives unused device memory back to the driver. Returns whether there was any.
    pub fn trim(&self) -> bool {
        self.memory.trim()
    }

    /// Runs `work`. If it runs out of memory and the pool has some to give back, runs it once more.
    #[doc(hidden)]
    pub fn retrying<T>(&self, work: impl FnMut() -> Result<T>) -> Result<T> {
        self.memory.retrying(work)
    }

    /// Stops the thread that gives unused memory back, so that the driver can shut down. Returns
    /// false if that thread is in a driver call now, and the caller must then try again.
    #[doc(hidden)]
    pub fn stop_trimming(&self) -> bool {
        self.memory.stop_timer()
    }
}
