//! The one thread that runs the program's callbacks: signal handlers, queue errors, memory faults.

use std::collections::{BTreeMap, VecDeque};

use crate::signal::{Condition, Watcher};
use crate::state::{self, Guard, State, Worker};
use crate::status::{Error, Status};
use crate::topology::Agent;

/// The program's `void *`, which the simulator only hands back.
pub(crate) type UserData = usize;
pub(crate) type SignalCallback = extern "C" fn(i64, UserData) -> bool;
pub(crate) type QueueCallback = extern "C" fn(Status, usize, UserData);
pub(crate) type SystemCallback = extern "C" fn(&MemoryFaultEvent, UserData) -> Status;

/// `hsa_amd_event_t`.
#[repr(C)]
pub(crate) struct MemoryFaultEvent {
    event_type: u32,
    agent: u64,
    address: u64,
    reasons: u32,
}

pub(crate) struct Handler {
    pub(crate) signal: u64,
    pub(crate) condition: Condition,
    pub(crate) callback: SignalCallback,
    pub(crate) data: UserData,
}

pub(crate) enum Failure {
    Queue { queue: u64, error: Error },
    Memory { gpu: usize, address: u64 },
}

#[derive(Default)]
pub(crate) struct Events {
    pub(crate) system_callbacks: Vec<(SystemCallback, UserData)>,
    /// By signal.
    handlers: BTreeMap<u64, Vec<Handler>>,
    failures: VecDeque<Failure>,
}

impl Events {
    pub(crate) fn raise(&mut self, failure: Failure) {
        self.failures.push_back(failure);
        Worker::Handlers.wake();
    }
}

pub(crate) fn register(state: &mut Guard, handler: Handler) {
    let watcher = Watcher::Handler(handler.condition);
    state.signals.watch(handler.signal, watcher);
    if state.signals.satisfies(handler.signal, watcher) {
        state.signals.due_for_handlers.push_back(handler.signal);
        Worker::Handlers.wake();
    }
    state.events.handlers.entry(handler.signal).or_default().push(handler);
}

pub(crate) fn run_handlers() {
    loop {
        let mut state = state::lock();
        if let Some(failure) = state.events.failures.pop_front() {
            deliver(state, failure);
        } else if let Some((handler, value)) = take_ready(&mut state) {
            drop(state);
            if (handler.callback)(value, handler.data) {
                register(&mut state::lock(), handler);
            }
        } else {
            drop(Worker::Handlers.sleep(state, None));
        }
    }
}

/// Picks any handler whose condition holds, with the value that it sees.
fn take_ready(state: &mut State) -> Option<(Handler, i64)> {
    let State { signals, events, random, .. } = state;
    loop {
        let position = random.below(signals.due_for_handlers.len().max(1));
        let signal = signals.due_for_handlers.swap_remove_front(position)?;
        let Some(handlers) = events.handlers.get_mut(&signal) else { continue };
        let seen = handlers.iter().enumerate().find_map(|(position, handler)| {
            Some((position, signals.observe(signal, Watcher::Handler(handler.condition))?.value))
        });
        if let Some((position, value)) = seen {
            let handler = handlers.remove(position);
            if handlers.is_empty() {
                events.handlers.remove(&signal);
            }
            return Some((handler, value));
        }
    }
}

fn deliver(state: Guard, failure: Failure) {
    match failure {
        Failure::Queue { queue, error } => {
            let Some(queue) = state.queues.get(&queue) else { return };
            let Some((callback, data)) = queue.callback else {
                violation!("a queue with no error callback failed")
            };
            let address = queue.address();
            drop(state);
            callback(Err(error), address, data);
        }
        Failure::Memory { gpu, address } => {
            const PAGE_NOT_PRESENT: u32 = 1;
            let callbacks = state.events.system_callbacks.clone();
            drop(state);
            let agent = Agent::Gpu(gpu).handle();
            let event =
                MemoryFaultEvent { event_type: 0, agent, address, reasons: PAGE_NOT_PRESENT };
            let results = callbacks.into_iter().map(|(callback, data)| callback(&event, data));
            if results.filter(Result::is_ok).count() == 0 {
                violation!("no system event handler accepted the memory fault at {address:#x}");
            }
        }
    }
}
