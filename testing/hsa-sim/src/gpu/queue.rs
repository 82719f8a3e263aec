//! An AQL queue: the ring that the program writes, and the packets taken from it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::dispatch::Dispatch;
use super::packet::{self, Packet};
use crate::code::Code;
use crate::counts;
use crate::events::{QueueCallback, UserData};
use crate::memory::Memory;
use crate::signal::{Signals, Watcher};
use crate::state::{State, Worker};

const SINGLE_PRODUCER: u32 = 1;

/// `hsa_queue_t`.
#[repr(C)]
struct Descriptor {
    queue_type: u32,
    features: u32,
    ring: u64,
    doorbell: u64,
    size: u32,
    reserved: u32,
    id: u64,
}

#[repr(C, align(64))]
struct Slot([AtomicU32; 16]);

impl Slot {
    fn new() -> Self {
        let slot = Self(Default::default());
        slot.free();
        slot
    }

    fn free(&self) {
        self.0[1..].iter().for_each(|word| word.store(packet::DIRT, Relaxed));
        self.0[0].store(packet::DIRT << 16 | u32::from(packet::INVALID), Release);
    }

    fn read(&self) -> Packet {
        Packet(std::array::from_fn(|word| self.0[word].load(Acquire)))
    }
}

pub(super) enum Work {
    Dispatch(Arc<Dispatch>),
    /// With the dependencies not yet seen at 0.
    Barrier(Vec<u64>),
}

pub(crate) struct Queue {
    pub(crate) gpu: usize,
    pub(crate) callback: Option<(QueueCallback, UserData)>,
    pub(crate) is_profiled: bool,
    pub(crate) read_index: u64,
    pub(crate) write_index: u64,
    /// The packets from `read_index` on, as they were when first seen.
    pub(super) published: VecDeque<(Packet, Work)>,
    pub(super) running: Vec<Arc<Dispatch>>,
    /// A kernel has ended with no system-scope release since.
    pub(super) needs_release: bool,
    /// A barrier has waited for a copy with no system-scope acquire since.
    pub(super) needs_acquire: bool,
    pub(super) halted: bool,
    descriptor: Box<Descriptor>,
    ring: Box<[Slot]>,
    last_doorbell: Option<u64>,
}

impl Queue {
    pub(crate) fn new(
        gpu: usize,
        size: u32,
        queue_type: u32,
        doorbell: u64,
        callback: Option<(QueueCallback, UserData)>,
    ) -> Self {
        let ring: Box<[Slot]> = (0..size).map(|_| Slot::new()).collect();
        Self {
            gpu,
            callback,
            is_profiled: false,
            read_index: 0,
            write_index: 0,
            published: VecDeque::new(),
            running: Vec::new(),
            needs_release: false,
            needs_acquire: false,
            halted: false,
            descriptor: Box::new(Descriptor {
                queue_type,
                features: 1,
                ring: ring.as_ptr() as u64,
                doorbell,
                size,
                reserved: 0,
                id: doorbell >> 6 & 0xFFFF_FFFF,
            }),
            ring,
            last_doorbell: None,
        }
    }

    /// The program's `hsa_queue_t *`.
    pub(crate) fn address(&self) -> usize {
        &raw const *self.descriptor as usize
    }

    pub(crate) fn doorbell(&self) -> u64 {
        self.descriptor.doorbell
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.read_index == self.write_index && self.running.is_empty()
    }

    /// Whether a producer has reserved a slot that is not free yet.
    pub(crate) fn is_overfull(&self) -> bool {
        self.write_index - self.read_index > self.ring.len() as u64
    }

    pub(crate) fn describe(&self) -> String {
        let running: Vec<&str> = self.running.iter().map(|it| it.kernel.name.as_str()).collect();
        let next = match self.published.front() {
            _ if self.halted => "halted".into(),
            Some((_, Work::Barrier(signals))) => format!("a barrier on {signals:#x?}"),
            Some((_, Work::Dispatch(dispatch))) => dispatch.kernel.name.clone(),
            None if self.read_index < self.write_index => "reserved but never rung".into(),
            None => "nothing".into(),
        };
        format!("GPU {}, running [{}], next: {next}", self.gpu, running.join(", "))
    }

    /// The kernels that are published and not complete.
    pub(crate) fn dispatches(&self) -> impl Iterator<Item = &Arc<Dispatch>> {
        let waiting = self.published.iter().filter_map(|(_, work)| match work {
            Work::Dispatch(dispatch) => Some(dispatch),
            Work::Barrier(_) => None,
        });
        waiting.chain(&self.running)
    }

    fn slot(&self, index: u64) -> &Slot {
        &self.ring[index as usize % self.ring.len()]
    }

    fn next_unseen(&self) -> u64 {
        self.read_index + self.published.len() as u64
    }

    /// Takes in every packet whose header is valid, whether or not its doorbell has rung.
    pub(super) fn scan(&mut self, signals: &mut Signals, code: &Code, memory: &Memory) {
        while !self.halted
            && self.next_unseen() < self.write_index
            && self.published.len() < self.ring.len()
        {
            let index = self.next_unseen();
            let packet = self.slot(index).read();
            if packet.kind() == packet::INVALID {
                return;
            }
            packet.check_complete(index);
            counts::PACKETS.add(1);
            let work = if packet.kind() == packet::DISPATCH {
                counts::DISPATCHES.add(1);
                let place = (self.doorbell(), index);
                Work::Dispatch(Arc::new(Dispatch::new(packet, place, self.gpu, code, memory)))
            } else {
                counts::BARRIERS.add(1);
                let dependencies = packet.dependencies();
                for &handle in &dependencies {
                    signals.watch(handle, Watcher::Barrier { gpu: self.gpu });
                }
                Work::Barrier(dependencies)
            };
            self.published.push_back((packet, work));
            self.check_no_barrier_awaits(packet.completion(), index);
            signals.promise(packet.completion(), Worker::PacketProcessor(self.gpu));
        }
    }

    fn check_no_barrier_awaits(&self, signal: u64, index: u64) {
        let awaits = |work: &Work| matches!(work, Work::Barrier(on) if on.contains(&signal));
        if signal != 0 && self.published.iter().any(|(_, work)| awaits(work)) {
            violation!(
                "deadlock: a barrier waits for packet {index}, which is behind it in its queue"
            );
        }
    }

    /// Removes the first packet and frees its slot.
    pub(super) fn consume(&mut self) -> Option<(Packet, Work)> {
        let (packet, work) = self.published.pop_front()?;
        let slot = self.slot(self.read_index);
        if slot.read() != packet {
            violation!("packet {} was overwritten after it was published", self.read_index);
        }
        slot.free();
        self.read_index += 1;
        Some((packet, work))
    }

    /// Stops the queue for good. Its signals never complete and its slots never come free.
    pub(crate) fn halt(&mut self, signals: &mut Signals) {
        self.halted = true;
        let worker = Worker::PacketProcessor(self.gpu);
        if !self.running.is_empty() {
            worker.wake();
        }
        for dispatch in self.running.drain(..) {
            signals.withdraw(dispatch.packet.completion(), worker);
        }
        for (packet, work) in self.published.drain(..) {
            signals.withdraw(packet.completion(), worker);
            if let Work::Barrier(dependencies) = work {
                for handle in dependencies {
                    signals.unwatch(handle, Watcher::Barrier { gpu: self.gpu });
                }
            }
        }
    }

    fn check_doorbell(&mut self, index: u64) {
        if index >= self.write_index {
            violation!(
                "the doorbell was rung with {index}, which is not a reserved packet's index"
            );
        }
        let previous = self.last_doorbell.replace(index);
        if self.descriptor.queue_type == SINGLE_PRODUCER && previous > Some(index) {
            violation!("the doorbell of a single-producer queue went back to {index}");
        }
        if index >= self.read_index + self.ring.len() as u64 {
            violation!("packet {index} was written to a full queue, so a live one was overwritten");
        }
        if !self.halted
            && index >= self.next_unseen()
            && self.slot(index).read().kind() == packet::INVALID
        {
            violation!("packet {index} is half-published: its doorbell rang before its header");
        }
    }
}

pub(crate) fn ring_doorbell(state: &mut State, doorbell: u64, index: u64) {
    let State { queues, signals, code, memory, .. } = state;
    if let Some(queue) = queues.get_mut(&doorbell) {
        queue.check_doorbell(index);
        queue.scan(signals, code, memory);
        Worker::PacketProcessor(queue.gpu).wake();
    }
}
