//! The packet processor: one thread for each GPU, which also runs that GPU's waves.

use std::sync::Arc;
use std::time::Instant;

use super::dispatch::Dispatch;
use super::packet::Packet;
use super::queue::{Queue, Work};
use super::scheduler::{Outcome, Scheduler};
use crate::events::Failure;
use crate::memory::Memory;
use crate::report;
use crate::signal::{Origin, Signals, Watcher};
use crate::state::{self, State, Worker};
use crate::status::Error;

/// How many kernels of one queue may overlap.
const OVERLAP: usize = 4;
/// An access from here up is an error of its queue, and no page fault.
const BEYOND_APERTURES: u64 = 4 << 48;

struct Processor {
    gpu: usize,
    scheduler: Scheduler,
    /// Launched, but kept from the scheduler so that later work can overtake them.
    held: Vec<(Instant, Arc<Dispatch>)>,
}

pub(crate) fn process_packets(gpu: usize) {
    let worker = Worker::PacketProcessor(gpu);
    let mut processor = Processor { gpu, scheduler: Scheduler::new(gpu), held: Vec::new() };
    let mut state = state::lock();
    loop {
        worker.take_wake();
        processor.advance(&mut state);
        let due = processor.held.iter().map(|(due, _)| *due).min();
        if processor.scheduler.is_idle() {
            state = worker.sleep(state, due);
            continue;
        }
        drop(state);
        let interrupted = || worker.take_wake() || due.is_some_and(|due| due <= Instant::now());
        let outcome = processor.scheduler.run(interrupted);
        state = state::lock();
        if let Some((dispatch, outcome)) = outcome {
            processor.conclude(&mut state, &dispatch, outcome);
        }
    }
}

impl Processor {
    fn advance(&mut self, state: &mut State) {
        let gpu = self.gpu;
        let State { queues, signals, code, memory, random, events, .. } = state;
        for queue in queues.values_mut().filter(|queue| queue.gpu == gpu) {
            queue.scan(signals, code, memory);
            while first_may_start(queue, signals)
                && let Some((packet, work)) = queue.consume()
            {
                if packet.acquires_system() {
                    queue.needs_acquire = false;
                    self.scheduler.synchronize_host_memory(memory);
                }
                let Work::Dispatch(dispatch) = work else {
                    self.complete(queue, &packet, signals, memory);
                    continue;
                };
                let name = &dispatch.kernel.name;
                if queue.needs_acquire {
                    violation!("{name} follows a copy with no system-scope acquire fence");
                }
                dispatch.check_arguments_unchanged();
                if queue.is_profiled {
                    signals.start_timing(packet.completion());
                }
                queue.running.push(Arc::clone(&dispatch));
                if let Err(error) = dispatch.hardware_check() {
                    report::note(format_args!(
                        "{name}: its dispatch packet is beyond the hardware"
                    ));
                    signals.after_fault = true;
                    queue.halt(signals);
                    events.raise(Failure::Queue { queue: dispatch.queue, error });
                } else if let Some(due) = random.hold() {
                    self.held.push((due, dispatch));
                } else {
                    self.scheduler.launch(dispatch);
                }
            }
        }

        let is_due = |(due, dispatch): &mut (Instant, Arc<Dispatch>)| {
            *due <= Instant::now() || signals.is_awaited(dispatch.packet.completion())
        };
        self.held.extract_if(.., is_due).for_each(|(_, dispatch)| self.scheduler.launch(dispatch));
        self.scheduler.retain(|it| queues.get(&it.queue).is_some_and(|queue| !queue.halted));
    }

    fn complete(
        &mut self,
        queue: &mut Queue,
        packet: &Packet,
        signals: &mut Signals,
        memory: &Memory,
    ) {
        if packet.releases_system() {
            queue.needs_release = false;
            self.scheduler.synchronize_host_memory(memory);
        }
        let origin = Origin::Packet { released: !queue.needs_release };
        signals.complete(packet.completion(), Worker::PacketProcessor(self.gpu), origin);
    }

    fn conclude(&mut self, state: &mut State, dispatch: &Arc<Dispatch>, outcome: Outcome) {
        let State { queues, signals, memory, events, .. } = state;
        let Some(queue) = queues.get_mut(&dispatch.queue).filter(|queue| !queue.halted) else {
            return;
        };
        // Clobbered arguments are the likelier cause of any fault.
        dispatch.check_arguments_unchanged();
        let name = &dispatch.kernel.name;
        match outcome {
            Outcome::Completed => {
                queue.running.retain(|running| !Arc::ptr_eq(running, dispatch));
                queue.needs_release = true;
                self.complete(queue, &dispatch.packet, signals, memory);
            }
            Outcome::Trapped { at } => {
                report::note(format_args!("{name} trapped at {at:#x} in its code"));
                signals.after_fault = true;
                queue.halt(signals);
                events.raise(Failure::Queue { queue: dispatch.queue, error: Error::EXCEPTION });
            }
            Outcome::Faulted { at, address } => {
                let cause = super::translation::explain_fault(memory, self.gpu, address);
                report::note(format_args!("{name}, at {at:#x} in its code, touched {cause}"));
                signals.after_fault = true;
                if address >= BEYOND_APERTURES {
                    queue.halt(signals);
                    let error = Error::MEMORY_APERTURE_VIOLATION;
                    return events.raise(Failure::Queue { queue: dispatch.queue, error });
                }
                // A page fault stops every queue of the GPU.
                for queue in queues.values_mut().filter(|queue| queue.gpu == self.gpu) {
                    queue.halt(signals);
                }
                events.raise(Failure::Memory { gpu: self.gpu, address });
            }
        }
    }
}

fn first_may_start(queue: &mut Queue, signals: &mut Signals) -> bool {
    let Some((packet, work)) = queue.published.front_mut() else { return false };
    if packet.waits_for_earlier_packets() && !queue.running.is_empty() {
        return false;
    }
    let Work::Barrier(dependencies) = work else { return queue.running.len() < OVERLAP };
    dependencies.retain(|&handle| {
        let seen = signals.observe(handle, Watcher::Barrier { gpu: queue.gpu });
        queue.needs_acquire |= seen.is_some_and(|signal| signal.origin == Origin::Copy);
        seen.is_none()
    });
    dependencies.is_empty()
}
