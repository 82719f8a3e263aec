//! Everything that the API and the simulator's threads share. It is never dropped, so calls from
//! exit handlers and static destructors find it whole.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, Once, PoisonError};
use std::time::Instant;

use crate::code::Code;
use crate::config::GPUS;
use crate::copy::{self, Engines};
use crate::events::{self, Events};
use crate::gpu::{self, Queue};
use crate::memory::Memory;
use crate::random::Random;
use crate::signal::Signals;

pub(crate) struct State {
    /// Calls of `hsa_init` less calls of `hsa_shut_down`.
    pub(crate) opened: u64,
    pub(crate) random: Random,
    pub(crate) signals: Signals,
    pub(crate) memory: Memory,
    pub(crate) code: Code,
    /// By doorbell signal.
    pub(crate) queues: BTreeMap<u64, Queue>,
    /// ROCr 6.1 and 6.2 keep a destroyed queue in a list that they walk when memory runs out.
    pub(crate) has_destroyed_queue: bool,
    pub(crate) engines: [Engines; GPUS],
    pub(crate) events: Events,
}

pub(crate) type Guard = MutexGuard<'static, State>;

static STARTED: AtomicBool = AtomicBool::new(false);
static FORKED: AtomicBool = AtomicBool::new(false);

static STATE: LazyLock<Mutex<State>> = LazyLock::new(|| {
    extern "C" fn in_child() {
        FORKED.store(true, Relaxed);
    }
    // SAFETY: the handler only sets a flag, and the library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    STARTED.store(true, Relaxed);
    Mutex::new(State {
        opened: 0,
        random: Random::new(0),
        signals: Signals::default(),
        memory: Memory::new(),
        code: Code::default(),
        queues: BTreeMap::new(),
        has_destroyed_queue: false,
        engines: Default::default(),
        events: Events::default(),
    })
});

pub(crate) fn started_in_this_process() -> bool {
    STARTED.load(Relaxed) && !FORKED.load(Relaxed)
}

pub(crate) fn lock() -> Guard {
    if FORKED.load(Relaxed) {
        violation!("HSA was called in a process forked after hsa_init");
    }
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Sleeps on `condvar`, for ever if there is no deadline.
pub(crate) fn sleep(condvar: &Condvar, state: Guard, deadline: Option<Instant>) -> Guard {
    let Some(deadline) = deadline else {
        return condvar.wait(state).unwrap_or_else(PoisonError::into_inner);
    };
    let timeout = deadline.saturating_duration_since(Instant::now());
    condvar.wait_timeout(state, timeout).unwrap_or_else(PoisonError::into_inner).0
}

impl State {
    /// What the program has made and not yet released.
    pub(crate) fn census(&self) -> [(&'static str, u64); 7] {
        let (allocations, bytes, locks) = self.memory.census();
        [
            ("live_allocations", allocations),
            ("live_bytes", bytes),
            ("live_locks", locks),
            ("live_signals", (self.signals.len() - self.queues.len()) as u64),
            ("live_queues", self.queues.len() as u64),
            ("live_executables", self.code.executables.len() as u64),
            ("live_readers", self.code.sources.len() as u64),
        ]
    }

    /// Rejects releasing the memory at `base` under work that names it.
    pub(crate) fn check_unused(&self, base: u64, verb: &str) {
        // After a fault, stranded work never runs; a copy that does run checks again.
        if !self.signals.after_fault && self.engines.iter().any(|engines| engines.use_memory(base))
        {
            violation!("memory at {base:#x} was {verb} while a copy still uses it");
        }
        if self.queues.values().flat_map(Queue::dispatches).any(|it| it.arguments_are_in(base)) {
            violation!("memory at {base:#x} was {verb} while it holds a kernel's arguments");
        }
    }
}

/// One of the simulator's threads. Each starts when first woken, and sleeps when idle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Worker {
    PacketProcessor(usize),
    CopyEngines(usize),
    Handlers,
}

struct Bell {
    started: Once,
    rung: AtomicBool,
    condvar: Condvar,
}

static BELLS: [Bell; 2 * GPUS + 1] = [const {
    Bell { started: Once::new(), rung: AtomicBool::new(false), condvar: Condvar::new() }
}; 2 * GPUS + 1];

impl Worker {
    fn bell(self) -> &'static Bell {
        &BELLS[match self {
            Self::PacketProcessor(gpu) => gpu,
            Self::CopyEngines(gpu) => GPUS + gpu,
            Self::Handlers => 2 * GPUS,
        }]
    }

    /// Call with the state locked.
    pub(crate) fn wake(self) {
        let bell = self.bell();
        bell.started.call_once(|| self.spawn());
        if !bell.rung.swap(true, Relaxed) {
            bell.condvar.notify_one();
        }
    }

    /// Whether [`Self::wake`] was called since the last time this was asked.
    pub(crate) fn take_wake(self) -> bool {
        self.bell().rung.swap(false, Relaxed)
    }

    pub(crate) fn sleep(self, state: Guard, deadline: Option<Instant>) -> Guard {
        if self.take_wake() { state } else { sleep(&self.bell().condvar, state, deadline) }
    }

    fn spawn(self) {
        let work = move || match self {
            Self::PacketProcessor(gpu) => gpu::process_packets(gpu),
            Self::CopyEngines(gpu) => copy::run_engines(gpu),
            Self::Handlers => events::run_handlers(),
        };
        // A dead worker would leave the program waiting for ever.
        let guarded = move || {
            let _ = std::panic::catch_unwind(work);
            violation!("internal error in {self:?}")
        };
        if let Err(error) = offramp_testing_support::pthread::spawn(guarded) {
            violation!("cannot start a thread for {self:?}: {error}");
        }
    }
}
