//! Owns a device's HSA signals, and records the work that each is pending for.
//!
//! That record lets us name the kernels that were running at a fault, and find a copy that failed.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ptr::null;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use core::time::Duration;

use offramp_core::sync::{Backoff, Mutex};
use offramp_core::{Error, Result};

use crate::fault::{self, FaultCause, FaultState};
use crate::hsa::Hsa;
use crate::kernarg::{Buffer, KernargAllocator};
use crate::packet::{Dependencies, PacketPosition};
use crate::topology::Gpu;

/// A fault completes no signal, so a sleeping waiter wakes this often to check for one.
const WAKES_PER_SECOND: u64 = 50;
/// How long a wait for room in a ring spins, before it starts to sleep between polls.
const RING_SPIN: Duration = Duration::from_micros(200);
/// Such a wait looks for a failed copy once in this many polls.
const RING_POLLS_PER_COPY_CHECK: u32 = 256;

/// What a signal is pending for.
#[derive(Default)]
pub(crate) enum PendingWork {
    #[default]
    None,
    Copy {
        size: usize,
    },
    Packet {
        position: PacketPosition,
        /// The kernel's name, or `None` for a barrier packet.
        kernel: Option<Arc<str>>,
        after: Dependencies,
    },
}

/// An HSA signal and our record of it. Its value is 1 while it is pending, 0 once it is complete,
/// and negative if its copy failed.
#[derive(Default)]
pub(crate) struct SignalState {
    pub(crate) handle: hsa_sys::Signal,
    /// Cleared once the host has seen the value 0, so that later polls need not ask the runtime.
    pub(crate) pending: AtomicBool,
    /// The polls that found it pending since the last check for a failed copy.
    pub(crate) polls: AtomicU32,
    pub(crate) work: Mutex<PendingWork>,
    /// How often the signal has been made pending. It changes only while `work` is locked.
    pub(crate) generation: AtomicU64,
    /// The buffer for the arguments of its launches.
    pub(crate) arguments: Mutex<Buffer>,
}

/// Lets any thread ask whether a copy has finished, even after its signal was reused or destroyed.
pub(crate) struct CopyHandle {
    pub(crate) state: Arc<SignalState>,
    pub(crate) generation: u64,
}

impl CopyHandle {
    /// `tracker` may be that of any device on the copy's GPU. A failed copy never finishes, and is
    /// recorded as a fault.
    pub(crate) fn has_finished(&self, tracker: &Tracker) -> bool {
        // While we hold this lock, nobody can mark the signal complete, and so nobody can reuse or
        // destroy it.
        let work = self.state.work.lock();
        match *work {
            PendingWork::Copy { size }
                if self.state.generation.load(Ordering::Relaxed) == self.generation =>
            {
                let value = tracker.value(&self.state);
                if value < 0 {
                    tracker.faults.record(FaultCause::Copy { size });
                }
                value == 0
            }
            _ => true,
        }
    }
}

#[derive(Default)]
struct SignalLists {
    all: Vec<Arc<SignalState>>,
    /// Those that are complete and that no `AmdSignal` holds.
    spare: Vec<Arc<SignalState>>,
}

/// The signals of one open device. Through them it knows which work is unfinished.
pub(crate) struct Tracker {
    pub(crate) hsa: &'static Hsa,
    pub(crate) gpu: &'static Gpu,
    pub(crate) faults: &'static FaultState,
    /// The rate of HSA's clock.
    pub(crate) ticks_per_second: u64,
    /// The longest sleep on a signal, in ticks of HSA's clock.
    pub(crate) sleep_ticks: u64,
    signals: Mutex<SignalLists>,
    pub(crate) kernargs: Mutex<KernargAllocator>,
    /// The error for a fault. It is worded once, so that every waiter reports the same.
    failure: Mutex<Option<Error>>,
}

impl Tracker {
    pub(crate) fn new(
        hsa: &'static Hsa,
        gpu: &'static Gpu,
        faults: &'static FaultState,
        ticks_per_second: u64,
    ) -> Self {
        Self {
            hsa,
            gpu,
            faults,
            ticks_per_second,
            sleep_ticks: ticks_per_second / WAKES_PER_SECOND,
            signals: Mutex::default(),
            kernargs: Mutex::new(KernargAllocator::new(hsa, gpu)),
            failure: Mutex::default(),
        }
    }

    /// Keeps a signal that has completed, for reuse.
    pub(crate) fn return_signal(&self, state: Arc<SignalState>) {
        self.signals.lock().spare.push(state);
    }

    /// Takes a spare signal, or creates one. It is complete.
    pub(crate) fn take_signal(&self) -> Result<Arc<SignalState>> {
        if let Some(spare) = self.signals.lock().spare.pop() {
            return Ok(spare);
        }
        fault::check_not_forked()?;
        let mut handle = hsa_sys::Signal::default();
        // SAFETY: the runtime writes only `handle`. An empty list of consumers lets any agent wait.
        unsafe { call!(self.hsa, hsa_amd_signal_create(0, 0, null(), 0, &mut handle)) }?;
        let state = Arc::new(SignalState { handle, ..SignalState::default() });
        self.signals.lock().all.push(Arc::clone(&state));
        Ok(state)
    }

    /// Whether the GPU has faulted. From then on we give nothing back to the runtime: the GPU may
    /// still be using it, and the runtime may block on a stopped queue.
    pub(crate) fn has_failed(&self) -> bool {
        self.faults.cause().is_some()
    }

    /// Fails if the GPU has faulted.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.faults.cause().map_or(Ok(()), |&cause| Err(self.failure(cause)))
    }

    /// Looks through all signals for a failed copy, and then fails if the GPU has faulted.
    ///
    /// No callback reports a failed copy. The commands that depend on it never start, and they
    /// stall every command behind them in a shared queue or engine, whichever stream it belongs to.
    pub(crate) fn check_failed_copies(&self) -> Result<()> {
        for state in self.signals.lock().all.iter().filter(|it| it.pending.load(Ordering::Acquire))
        {
            if matches!(*state.work.lock(), PendingWork::Copy { .. }) && self.value(state) < 0 {
                self.record_failed_copy(state);
            }
        }
        self.check()
    }

    /// Calls `poll` until it finds room in a ring. Fails if the GPU faults first.
    pub(crate) fn wait_until<T>(&self, mut poll: impl FnMut() -> Option<T>) -> Result<T> {
        let mut backoff = Backoff::new(RING_SPIN);
        let mut polls = 0;
        loop {
            if let Some(found) = poll() {
                return Ok(found);
            }
            polls = (polls + 1) % RING_POLLS_PER_COPY_CHECK;
            if polls == 0 { self.check_failed_copies() } else { self.check() }?;
            backoff.pause();
        }
    }

    pub(crate) fn value(&self, state: &SignalState) -> i64 {
        // SAFETY: a signal is destroyed only when its tracker is dropped. Each caller either has
        // that tracker, or holds a lock that keeps the signal pending.
        unsafe { (self.hsa.api.hsa_signal_load_scacquire)(state.handle) }
    }

    #[cold]
    pub(crate) fn record_failed_copy(&self, state: &SignalState) {
        let size = if let PendingWork::Copy { size } = *state.work.lock() { size } else { 0 };
        self.faults.record(FaultCause::Copy { size });
    }

    #[cold]
    fn failure(&self, cause: FaultCause) -> Error {
        let queue = match cause {
            // Naming the kernels takes calls of ROCr, which a forked child must never make.
            FaultCause::Forked => return cause.error(self.hsa, &[]),
            FaultCause::Queue { queue, .. } => Some(queue),
            _ => None,
        };
        let describe = || cause.error(self.hsa, &self.running_kernels(queue));
        self.failure.lock().get_or_insert_with(describe).clone()
    }

    /// The names of the kernels that may be running, on one queue or on all. Those are the
    /// unfinished kernels whose dependencies have finished.
    fn running_kernels(&self, queue: Option<usize>) -> Vec<Arc<str>> {
        let signals = self.signals.lock();
        let pending = signals.all.iter().filter(|state| state.pending.load(Ordering::Acquire));
        let unfinished = pending.filter(|state| self.value(state) != 0);
        let unfinished: BTreeMap<_, _> = unfinished.map(|it| (it.handle.handle, it)).collect();
        let mut names = BTreeSet::new();
        for state in unfinished.values() {
            if let PendingWork::Packet { position, kernel, after } = &*state.work.lock()
                && queue.is_none_or(|queue| queue == position.queue())
                && !after.iter().any(|signal| unfinished.contains_key(&signal.handle))
            {
                names.extend(kernel.clone());
            }
        }
        names.into_iter().collect()
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        if self.has_failed() {
            return;
        }
        // SAFETY: each `AmdSignal` holds the tracker, and leaks it if dropped while pending. So all
        // signals are complete, and no launch is reading its arguments.
        unsafe {
            for state in &self.signals.get_mut().all {
                (self.hsa.api.hsa_signal_destroy)(state.handle);
            }
            self.kernargs.get_mut().free();
        }
    }
}
