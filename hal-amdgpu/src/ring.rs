//! An HSA queue's ring of packets.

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

/// An HSA queue. None is ever destroyed: ROCr 6.1 and 6.2 go on listing it, and use the freed
/// memory when an allocation fails.
#[derive(Clone, Copy)]
struct HsaQueue {
    queue: NonNull<hsa_sys::Queue>,
    size: u32,
    /// The packets that rings have pushed. Any others are the program's.
    pushed: u64,
    /// The serial number of our latest command.
    last_serial: u64,
    /// Never freed, like the queue itself.
    unfinished: &'static PacketCount,
}

// SAFETY: HSA queues may be used from any thread.
unsafe impl Send for HsaQueue {}

/// A GPU's queues that no ring is using.
#[derive(Default)]
pub(crate) struct SpareQueues(Mutex<Vec<HsaQueue>>);

impl HsaQueue {
    fn take_or_create(tracker: &Tracker, spare: &SpareQueues, size: u32) -> Result<Self> {
        const NO_HINT: u32 = u32::MAX;
        let gpu = tracker.gpu;
        let mut queue = null_mut();
        // Held throughout, since ROCr adds a new queue to a list of the GPU's that it does not lock.
        let mut spare = spare.0.lock();
        if let Some(position) = spare.iter().position(|it| it.size == size) {
            return Ok(spare.swap_remove(position));
        }
        let on_error = fault::on_queue_error;
        let fault_state = ptr::from_ref(tracker.faults).cast_mut().cast();
        // SAFETY: the callback takes an alarm, which lives for ever, and success gives a queue.
        // It has several producers, since interoperating code may add packets too.
        unsafe {
            let agent = gpu.agent;
            let kind = QueueType::MULTI;
            let on_error = Some(on_error as _);
            call!(
                tracker.hsa,
                hsa_queue_create(
                    agent,
                    size,
                    kind,
                    on_error,
                    fault_state,
                    NO_HINT,
                    NO_HINT,
                    &mut queue
                )
            )
            .map_err(|cause| {
                cause.context(format_args!("cannot make a queue of {size} packets"))
            })?;
            let unfinished = Box::leak(Box::new(PacketCount::new(queue.addr())));
            Ok(Self {
                queue: NonNull::new_unchecked(queue),
                size,
                pushed: 0,
                last_serial: 0,
                unfinished,
            })
        }
    }
}

pub(crate) struct Ring {
    tracker: Arc<Tracker>,
    hsa_queue: HsaQueue,
    /// Where the HSA queue goes when the ring is dropped.
    spare: &'static SpareQueues,
    /// Slots below this index are known to be free, so the runtime need not be asked.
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

    /// Whether the host has seen every packet that has a place finish.
    pub(crate) fn is_idle(&self) -> bool {
        self.hsa_queue.unfinished.is_zero()
    }

    /// The place of the packet that is about to be pushed.
    pub(crate) fn next_position(&mut self) -> PacketPosition {
        self.hsa_queue.last_serial += 1;
        self.hsa_queue.unfinished.add(self.hsa_queue.last_serial)
    }

    pub(crate) fn ends_with(&self, position: &PacketPosition) -> bool {
        position.queue() == self.address() && position.serial == self.hsa_queue.last_serial
    }

    /// How many packets the program has added through the queue's address.
    pub(crate) fn foreign_packets(&self) -> u64 {
        let reserve = self.tracker.hsa.api.hsa_queue_add_write_index_relaxed;
        // SAFETY: the queue is alive, and reserving no slot only reads its write index.
        unsafe { reserve(self.hsa_queue.queue.as_ptr(), 0) }.wrapping_sub(self.hsa_queue.pushed)
    }

    /// Adds a few packets and rings the doorbell once. Fails only if the GPU has, when it no
    /// longer matters that reserved slots stay empty.
    ///
    /// # Safety
    /// The packets are sound, and what they name lives until they have finished.
    pub(crate) unsafe fn push(&mut self, packets: &[Packet]) -> Result<()> {
        let api = &self.tracker.hsa.api;
        let count = packets.len() as u64;
        // SAFETY: the queue is alive and its description never changes. A slot is written only
        // once it is both reserved and free, and the GPU reads it only after its header.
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
                // `HSA_ALLOCATE_QUEUE_DEV_MEM=1` makes the ring write-combined device memory, where
                // a release alone does not keep stores in order.
                fence(Ordering::SeqCst);
                AtomicU32::from_ptr(slot).store(words[0], Ordering::Release);
            }
            (api.hsa_signal_store_screlease)(doorbell_signal, last as i64);
        }
        Ok(())
    }

    /// Waits until the slot for `index` is free, and returns the first index whose slot is not.
    fn wait_for_slot(&self, index: u64, size: u64) -> Result<u64> {
        let read_index = self.tracker.hsa.api.hsa_queue_load_read_index_scacquire;
        self.tracker.wait_until(|| {
            // SAFETY: the queue is alive.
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
