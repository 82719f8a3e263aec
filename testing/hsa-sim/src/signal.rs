//! Signals, with a record of who will complete each and who has yet to see it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar, LazyLock};
use std::time::Instant;

use crate::config::CONFIG;
use crate::state::Worker;

/// The runtime's clock, which counts nanoseconds.
pub(crate) fn ticks() -> u64 {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    EPOCH.elapsed().as_nanos() as u64
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Condition {
    Equal(i64),
    NotEqual(i64),
    Less(i64),
    AtLeast(i64),
}

impl Condition {
    pub(crate) const ZERO: Self = Self::Equal(0);

    pub(crate) fn new(code: u32, value: i64) -> Self {
        match code {
            0 => Self::Equal(value),
            1 => Self::NotEqual(value),
            2 => Self::Less(value),
            3 => Self::AtLeast(value),
            _ => violation!("{code} is not a signal condition"),
        }
    }

    pub(crate) fn holds(self, value: i64) -> bool {
        match self {
            Self::Equal(other) => value == other,
            Self::NotEqual(other) => value != other,
            Self::Less(other) => value < other,
            Self::AtLeast(other) => value >= other,
        }
    }
}

/// Something that waits for a signal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Watcher {
    Barrier { gpu: usize },
    Copy { gpu: usize },
    Handler(Condition),
    Thread(Condition),
}

impl Watcher {
    fn condition(self) -> Condition {
        match self {
            Self::Barrier { .. } | Self::Copy { .. } => Condition::ZERO,
            Self::Handler(condition) | Self::Thread(condition) => condition,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Barrier { .. } => "a barrier packet",
            Self::Copy { .. } => "a copy",
            Self::Handler(_) => "a handler",
            Self::Thread(_) => "a waiting thread",
        }
    }
}

/// What last changed a signal, which decides the fences that its dependents need.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Origin {
    #[default]
    Host,
    Copy,
    /// A copy of no bytes, which leaves its signal as it is.
    EmptyCopy,
    Packet {
        /// Whether the queue's kernels have been released at system scope.
        released: bool,
    },
}

#[derive(Default)]
pub(crate) struct Signal {
    pub(crate) value: i64,
    pub(crate) origin: Origin,
    /// When its latest operation began and ended, if that was profiled.
    pub(crate) times: Option<[u64; 2]>,
    /// Loads since the value last changed.
    pub(crate) polls: u32,
    /// Threads asleep on `changed`.
    pub(crate) sleepers: u32,
    pub(crate) changed: Arc<Condvar>,
    producers: Vec<Worker>,
    watchers: Vec<Watcher>,
}

impl Signal {
    /// Tells whoever holds this signal's work back that a thread now sleeps on it.
    pub(crate) fn hurry(&self) {
        self.producers.iter().for_each(|worker| worker.wake());
    }

    pub(crate) fn has_dependent_copy(&self) -> bool {
        self.watchers.iter().any(|watcher| matches!(watcher, Watcher::Copy { .. }))
    }
}

/// Handles are never used twice, so a stale one is always caught.
#[derive(Default)]
pub(crate) struct Signals {
    live: BTreeMap<u64, Signal>,
    created: u64,
    /// Signals that have met a handler's condition, once for each such handler.
    pub(crate) due_for_handlers: VecDeque<u64>,
    /// Work stranded by a fault never completes, so its signals may then be forced or destroyed.
    pub(crate) after_fault: bool,
}

impl Signals {
    pub(crate) fn len(&self) -> usize {
        self.live.len()
    }

    pub(crate) fn create(&mut self, value: i64) -> u64 {
        self.created += 1;
        let handle = 0x5160_0000_0000_0000 + 64 * self.created;
        self.live.insert(handle, Signal { value, ..Signal::default() });
        handle
    }

    pub(crate) fn get(&mut self, handle: u64) -> &mut Signal {
        self.live.get_mut(&handle).unwrap_or_else(|| violation!("{handle:#x} is not a live signal"))
    }

    pub(crate) fn destroy(&mut self, handle: u64) {
        let strict = !self.after_fault;
        let signal = self.get(handle);
        if strict && !signal.producers.is_empty() {
            violation!("signal {handle:#x} was destroyed before its operation completed");
        }
        if strict && let Some(watcher) = signal.watchers.first() {
            violation!("signal {handle:#x} was destroyed while {} depends on it", watcher.name());
        }
        self.live.remove(&handle);
    }

    fn set(&mut self, handle: u64, change: impl FnOnce(i64) -> i64, origin: Origin) {
        let Some(signal) = self.live.get_mut(&handle) else { return };
        let value = change(signal.value);
        (signal.value, signal.origin, signal.polls) = (value, origin, 0);
        for watcher in signal.watchers.iter().filter(|watcher| watcher.condition().holds(value)) {
            match *watcher {
                Watcher::Barrier { gpu } => Worker::PacketProcessor(gpu).wake(),
                Watcher::Copy { gpu } => Worker::CopyEngines(gpu).wake(),
                Watcher::Handler(_) => {
                    self.due_for_handlers.push_back(handle);
                    Worker::Handlers.wake();
                }
                Watcher::Thread(_) => {}
            }
        }
        if signal.sleepers > 0 {
            signal.changed.notify_all();
        }
    }

    /// The host overwrites the value.
    pub(crate) fn store(&mut self, handle: u64, value: i64) {
        if !self.after_fault && !self.get(handle).producers.is_empty() {
            violation!("signal {handle:#x} was reset before its operation completed");
        }
        self.update(handle, |_| value);
    }

    /// The host changes the value.
    pub(crate) fn update(&mut self, handle: u64, change: impl FnOnce(i64) -> i64) {
        let strict = !self.after_fault;
        let signal = self.get(handle);
        let (old, new) = (signal.value, change(signal.value));
        let misses = |it: &&Watcher| it.condition().holds(old) && !it.condition().holds(new);
        if strict && let Some(watcher) = signal.watchers.iter().find(misses) {
            violation!(
                "signal {handle:#x} was reset before {} saw its value {old}",
                watcher.name()
            );
        }
        self.set(handle, |_| new, Origin::Host);
    }

    /// Records that `worker` will subtract 1. Handle 0 is no signal.
    pub(crate) fn promise(&mut self, handle: u64, worker: Worker) {
        if handle == 0 {
            return;
        }
        let strict = !self.after_fault;
        let signal = self.get(handle);
        let (value, pending) = (signal.value, signal.producers.len());
        if strict && value <= pending as i64 {
            violation!(
                "completion signal {handle:#x} was reused too soon or not reset: \
                 its value is {value}, with {pending} operations pending"
            );
        }
        signal.producers.push(worker);
        signal.times = None;
    }

    /// Notes that a profiled operation begins. It ends when it completes the signal.
    pub(crate) fn start_timing(&mut self, handle: u64) {
        if let Some(signal) = self.live.get_mut(&handle) {
            signal.times = Some([ticks(); 2]);
        }
    }

    /// Takes a promise back.
    pub(crate) fn withdraw(&mut self, handle: u64, worker: Worker) {
        if let Some(signal) = self.live.get_mut(&handle) {
            remove_one(&mut signal.producers, worker);
        }
    }

    pub(crate) fn complete(&mut self, handle: u64, worker: Worker, origin: Origin) {
        self.withdraw(handle, worker);
        if let Some([_, end]) = self.live.get_mut(&handle).and_then(|it| it.times.as_mut()) {
            *end = ticks();
        }
        self.set(handle, |value| value.wrapping_sub(1), origin);
    }

    pub(crate) fn fail(&mut self, handle: u64, worker: Worker) {
        self.after_fault = true;
        self.withdraw(handle, worker);
        self.set(handle, |_| -1, Origin::Copy);
    }

    pub(crate) fn watch(&mut self, handle: u64, watcher: Watcher) {
        if CONFIG.lazy_copies {
            self.get(handle).hurry();
        }
        self.get(handle).watchers.push(watcher);
    }

    pub(crate) fn unwatch(&mut self, handle: u64, watcher: Watcher) {
        if let Some(signal) = self.live.get_mut(&handle) {
            remove_one(&mut signal.watchers, watcher);
        }
    }

    pub(crate) fn satisfies(&self, handle: u64, watcher: Watcher) -> bool {
        self.live.get(&handle).is_some_and(|signal| watcher.condition().holds(signal.value))
    }

    /// If the watcher's condition holds, ends its watch and returns the signal.
    pub(crate) fn observe(&mut self, handle: u64, watcher: Watcher) -> Option<&Signal> {
        self.satisfies(handle, watcher).then(|| {
            self.unwatch(handle, watcher);
            &self.live[&handle]
        })
    }

    pub(crate) fn is_awaited(&self, handle: u64) -> bool {
        self.live.get(&handle).is_some_and(|signal| {
            signal.sleepers > 0 || (CONFIG.lazy_copies && !signal.watchers.is_empty())
        })
    }
}

fn remove_one<T: PartialEq>(items: &mut Vec<T>, item: T) {
    if let Some(position) = items.iter().position(|other| *other == item) {
        items.swap_remove(position);
    }
}
