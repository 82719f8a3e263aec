//! Creates HSA queues, and writes packets into their ring buffers.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ptr::{self, NonNull, null_mut};
use core::sync::atomic::{AtomicU32, Ordering, fence};

use hsa_sys::QueueType;
use offramp_core::Result;
use offramp_core::sync::Mutex;

use crate::fault;
use crate::packet::{Packet, PacketCount, PacketPosition};
use crate::tracker::Tracker;

/// An HSA queue. We never destroy one, because ROCr 6.1 and 6.2 keep a destroyed queue in a list,
/// and use its freed memory when an allocation fails.
#[derive(Clone, Copy)]
struct HsaQueue {
    queue: NonNull<hsa_sys::Queue>,
    size: u32,
    /// How many packets we have added. Any others in the queue are the program's.
    pushed: u64,
    /// The serial number of our latest command.
    last_serial: u64,
    /// Never freed, like the queue itself.
    unfinished: &'static PacketCount,
}

// SAFETY: HSA queues may be used from any thread.
unsafe impl Send for HsaQueue {}

/// The HSA queues of one GPU that are not in use. They are kept for the next ring of the same size.
#[derive(Default)]
pub(crate) struct SpareQueues(Mutex<Vec<HsaQueue>>);

impl HsaQueue {
    fn take_or_create(tracker: &Tracker, spare: &SpareQueues, size: u32) -> Result<Self> {
        const NO_HINT: u32 = u32::MAX;
        // Hold the lock while creating a queue too: ROCr adds it to a list that it does not lock.
        let mut spare = spare.0.lock();
        if let Some(position) = spare.iter().position(|it| it.size == size) {
            return Ok(spare.swap_remove(position));
        }
        // The queue has several producers, because the program may add packets through `interop`.
        let kind = QueueType::MULTI;
        let agent = tracker.gpu.agent;
        let on_error = Some(fault::on_queue_error as _);
        let faults = ptr::from_ref(tracker.faults).cast_mut().cast();
        let mut queue = null_mut();
        // SAFETY: `on_queue_error` takes its data to be a `FaultState`, and this one is never
        // freed.
        unsafe {
            call!(
                tracker.hsa,
                hsa_queue_create(agent, size, kind, on_error, faults, NO_HINT, NO_HINT, &mut queue)
            )
        }
        .map_err(|cause| cause.context(format_args!("cannot make a queue of {size} packets")))?;
        let unfinished = Box::leak(Box::new(PacketCount::new(queue.addr())));
        // SAFETY: the call succeeded, so it has set `queue`.
        let queue = unsafe { NonNull::new_unchecked(queue) };
        Ok(Self { queue, size, pushed: 0, last_serial: 0, unfinished })
    }
}

/// Writes packets into an HSA queue. The owner's lock keeps our own threads from interleaving.
pub(crate) struct Ring {
    tracker: Arc<Tracker>,
    hsa_queue: HsaQueue,
    /// Where the HSA queue goes when the ring is dropped.
    spare: &'static SpareQueues,
    /// The slots for indices below this are known to be free, so we need not ask the runtime.
    free_until: u64,
}

impl Ring {
    pub(crate) fn new(
        tracker: Arc<Tracker>,
        spare: &'static SpareQueues,
        size: u32,
    ) -> Result<Self> {
        let hsa_queue = HsaQueue::take_or_create(&tracker, spare, size)?;
        Ok(Self { tracker, hsa_queue, spare, free_until: 0 })
    }

    /// The address of the HSA queue.
    pub(crate) fn address(&self) -> usize {
        self.hsa_queue.queue.addr().get()
    }

    /// Whether the host has seen all of our commands in this queue finish.
    pub(crate) fn is_idle(&self) -> bool {
        self.hsa_queue.unfinished.is_zero()
    }

    /// Counts the command that is about to be pushed as unfinished, and returns its position.
    pub(crate) fn next_position(&mut self) -> PacketPosition {
        self.hsa_queue.last_serial += 1;
        self.hsa_queue.unfinished.add(self.hsa_queue.last_serial)
    }

    /// Whether `position` is that of our latest command in this queue.
    pub(crate) fn ends_with(&self, position: &PacketPosition) -> bool {
        position.queue() == self.address() && position.serial == self.hsa_queue.last_serial
    }

    /// How many packets the program itself has added, through `interop`.
    pub(crate) fn foreign_packets(&self) -> u64 {
        let reserve = self.tracker.hsa.api.hsa_queue_add_write_index_relaxed;
        // SAFETY: HSA queues are never destroyed. Reserving zero slots only reads the write index.
        unsafe { reserve(self.hsa_queue.queue.as_ptr(), 0) }.wrapping_sub(self.hsa_queue.pushed)
    }

    /// Adds packets to the ring, and rings the doorbell once. If the ring is full, it waits for
    /// room.
    ///
    /// It fails only if the GPU has faulted. The slots that it reserved then stay empty, which
    /// would stall the queue, but the queue is of no more use anyway.
    ///
    /// # Safety
    /// The packets are valid, and all that they name stays alive until they have finished.
    pub(crate) unsafe fn push(&mut self, packets: &[Packet]) -> Result<()> {
        let api = &self.tracker.hsa.api;
        let count = packets.len() as u64;
        // SAFETY: HSA queues are never destroyed, and the fields that we read never change. We
        // write a slot only once it is both reserved and free, and the GPU reads it only after its
        // header.
        unsafe {
            let hsa_sys::Queue { base_address, doorbell_signal, size, .. } =
                self.hsa_queue.queue.read();
            let first =
                (api.hsa_queue_add_write_index_relaxed)(self.hsa_queue.queue.as_ptr(), count);
            self.hsa_queue.pushed += count;
            let last = first + count - 1;
            if last >= self.free_until {
                self.free_until = self.wait_for_slot(last, size.into())?;
            }
            for (index, Packet(words)) in (first..).zip(packets) {
                let slot = base_address.cast::<Packet>().add(index as usize & (size as usize - 1));
                let slot = slot.cast::<u32>();
                slot.add(1).copy_from_nonoverlapping(words[1..].as_ptr(), words.len() - 1);
                // With `HSA_ALLOCATE_QUEUE_DEV_MEM=1`, the ring is in write-combined device memory.
                // A release store is then not enough to keep the header behind the body.
                fence(Ordering::SeqCst);
                AtomicU32::from_ptr(slot).store(words[0], Ordering::Release);
            }
            (api.hsa_signal_store_screlease)(doorbell_signal, last as i64);
        }
        Ok(())
    }

    /// Waits until the slot for `index` is free. Returns the first index whose slot is still in
    /// use.
    fn wait_for_slot(&self, index: u64, size: u64) -> Result<u64> {
        let read_index = self.tracker.hsa.api.hsa_queue_load_read_index_scacquire;
        self.tracker.wait_until(|| {
            // SAFETY: HSA queues are never destroyed.
            let free_until = unsafe { read_index(self.hsa_queue.queue.as_ptr()) } + size;
            (index < free_until).then_some(free_until)
        })
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.spare.0.lock().push(self.hsa_queue);
    }
}
