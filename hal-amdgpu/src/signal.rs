//! Signals, and the record of unfinished work that they keep.

use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::Any;
use core::ptr::null;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use core::time::Duration;

use hsa_sys::{Condition, WaitState};
use offramp_core::hal::{Address, Signal};
use offramp_core::sync::{Backoff, Mutex};
use offramp_core::{Error, Result, error};

use crate::fault::{self, FaultCause};
use crate::hsa::Hsa;
use crate::kernarg::{Buffer, KernargAllocator};
use crate::ring::PacketPosition;
use crate::topology::{Gpu, System};

/// A sleeper wakes this often to look for a fault, which completes no signal.
const WAKES_PER_SECOND: u64 = 50;
/// A signal that is polled in vain this often has the other signals checked for a failed copy.
const POLLS_PER_COPY_CHECK: u32 = 1 << 14;
/// How long a wait for room polls before the polls are spaced out.
const RING_SPIN: Duration = Duration::from_micros(200);
const RING_POLLS_PER_COPY_CHECK: u32 = 256;

/// The dependencies of a command that were pending when it was submitted: one barrier's worth.
pub(crate) type Dependencies = heapless::Vec<hsa_sys::Signal, 5>;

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
        /// None for a marker.
        kernel: Option<Arc<str>>,
        after: Dependencies,
    },
}

/// An HSA signal, which is 1 while pending, 0 once complete and negative if its copy failed.
struct SignalState {
    handle: hsa_sys::Signal,
    /// Cleared once the host has seen the 0, which saves asking again.
    pending: AtomicBool,
    polls: AtomicU32,
    work: Mutex<PendingWork>,
    /// How often it has been armed. Changes only under the lock of `work`.
    generation: AtomicU64,
    arguments: Mutex<Buffer>,
}

/// Lets any thread ask after a copy, even once its signal has been reused or destroyed.
pub(crate) struct CopyHandle {
    state: Arc<SignalState>,
    generation: u64,
}

impl CopyHandle {
    /// `tracker` is any of the copy's GPU.
    pub(crate) fn has_finished(&self, tracker: &Tracker) -> bool {
        // While it is held, the signal cannot be settled, and so not reused or destroyed.
        let work = self.state.work.lock();
        match *work {
            PendingWork::Copy { size }
                if self.state.generation.load(Ordering::Relaxed) == self.generation =>
            {
                let value = tracker.value(&self.state);
                if value < 0 {
                    tracker.gpu.fault_state.record(FaultCause::Copy { size });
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
    spare: Vec<Arc<SignalState>>,
}

/// The signals of one device, through which it knows what is unfinished.
pub(crate) struct Tracker {
    pub(crate) hsa: &'static Hsa,
    pub(crate) gpu: &'static Gpu,
    sleep_ticks: u64,
    signals: Mutex<SignalLists>,
    kernargs: Mutex<KernargAllocator>,
    /// Worded once, so that every waiter reports the same.
    failure: Mutex<Option<Error>>,
}

impl Tracker {
    pub(crate) fn new(system: &'static System, gpu: &'static Gpu) -> Self {
        Self {
            hsa: &system.hsa,
            gpu,
            sleep_ticks: system.ticks_per_second / WAKES_PER_SECOND,
            signals: Mutex::default(),
            kernargs: Mutex::new(KernargAllocator::new(&system.hsa, gpu)),
            failure: Mutex::default(),
        }
    }

    pub(crate) fn signal(self: &Arc<Self>) -> Result<AmdSignal> {
        let spare = self.signals.lock().spare.pop();
        Ok(AmdSignal { state: spare.map_or_else(|| self.create(), Ok)?, tracker: Arc::clone(self) })
    }

    fn create(&self) -> Result<Arc<SignalState>> {
        fault::check_not_forked()?;
        let mut handle = hsa_sys::Signal::default();
        // SAFETY: an empty list of consumers means any.
        unsafe { call!(self.hsa, hsa_amd_signal_create(0, 0, null(), 0, &mut handle)) }?;
        let state = Arc::new(SignalState {
            handle,
            pending: AtomicBool::new(false),
            polls: AtomicU32::new(0),
            work: Mutex::default(),
            generation: AtomicU64::new(0),
            arguments: Mutex::default(),
        });
        self.signals.lock().all.push(Arc::clone(&state));
        Ok(state)
    }

    /// After a fault nothing says that the GPU has let go of anything, and the runtime may block
    /// on a stopped queue, so nothing is given back to it.
    pub(crate) fn has_failed(&self) -> bool {
        self.gpu.fault_state.cause().is_some()
    }

    /// Fails once the GPU has.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.gpu.fault_state.cause().map_or(Ok(()), |&cause| Err(self.failure(cause)))
    }

    /// As [`check`](Self::check), after looking for a failed copy. No callback reports one, and it
    /// stalls whatever shares a queue or an engine with its dependents, in any stream.
    fn check_failed_copies(&self) -> Result<()> {
        for state in self.signals.lock().all.iter().filter(|it| it.pending.load(Ordering::Acquire))
        {
            if matches!(*state.work.lock(), PendingWork::Copy { .. }) && self.value(state) < 0 {
                self.record_failed_copy(state);
            }
        }
        self.check()
    }

    /// Polls for room in a ring until `poll` finds it, or the GPU fails.
    pub(crate) fn wait_until<T>(&self, mut poll: impl FnMut() -> Option<T>) -> Result<T> {
        let (mut backoff, mut polls) = (Backoff::new(RING_SPIN), 0);
        loop {
            if let Some(found) = poll() {
                return Ok(found);
            }
            polls = (polls + 1) % RING_POLLS_PER_COPY_CHECK;
            if polls == 0 { self.check_failed_copies() } else { self.check() }?;
            backoff.pause();
        }
    }

    fn value(&self, state: &SignalState) -> i64 {
        // SAFETY: signals live as long as the tracker.
        unsafe { (self.hsa.api.hsa_signal_load_scacquire)(state.handle) }
    }

    #[cold]
    fn record_failed_copy(&self, state: &SignalState) {
        let size = if let PendingWork::Copy { size } = *state.work.lock() { size } else { 0 };
        self.gpu.fault_state.record(FaultCause::Copy { size });
    }

    #[cold]
    fn failure(&self, cause: FaultCause) -> Error {
        if let FaultCause::Forked = cause {
            return cause.error(self.hsa, &[]);
        }
        let describe = || {
            let queue =
                if let FaultCause::Queue { queue, .. } = cause { Some(queue) } else { None };
            let kernels = self.running_kernels(queue);
            cause.error(self.hsa, &kernels.iter().map(String::as_str).collect::<Vec<_>>())
        };
        self.failure.lock().get_or_insert_with(describe).clone()
    }

    /// The unfinished kernels whose dependencies have finished, on one queue or on all.
    fn running_kernels(&self, queue: Option<usize>) -> Vec<String> {
        let signals = self.signals.lock();
        let unfinished = signals.all.iter().filter(|state| state.pending.load(Ordering::Acquire));
        let mut unfinished: Vec<_> = unfinished.filter(|state| self.value(state) != 0).collect();
        unfinished.sort_unstable_by_key(|state| state.handle.handle);
        let is_unfinished = |signal: &hsa_sys::Signal| {
            unfinished.binary_search_by_key(&signal.handle, |state| state.handle.handle).is_ok()
        };
        let name_if_running = |state: &&Arc<SignalState>| match &*state.work.lock() {
            PendingWork::Packet { position, kernel: Some(name), after }
                if queue.is_none_or(|queue| queue == position.queue())
                    && !after.iter().any(is_unfinished) =>
            {
                Some(String::from(&**name))
            }
            _ => None,
        };
        let mut names: Vec<String> = unfinished.iter().filter_map(name_if_running).collect();
        names.sort_unstable();
        names.dedup();
        names
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        if self.has_failed() {
            return;
        }
        // SAFETY: every signal has been dropped, which its owner does once its work has finished.
        unsafe {
            for state in &self.signals.get_mut().all {
                (self.hsa.api.hsa_signal_destroy)(state.handle);
            }
            self.kernargs.get_mut().free();
        }
    }
}

pub(crate) struct AmdSignal {
    state: Arc<SignalState>,
    tracker: Arc<Tracker>,
}

impl AmdSignal {
    pub(crate) fn of(signal: &dyn Signal) -> Result<&Self> {
        (signal as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| error!(InvalidArgument, "the signal is not an AMD GPU's"))
    }

    pub(crate) fn handle(&self) -> hsa_sys::Signal {
        self.state.handle
    }

    /// At least `size` bytes for the arguments of the launch that this signal will track.
    pub(crate) fn argument_buffer(&self, size: usize) -> Result<Address> {
        let mut buffer = self.state.arguments.lock();
        if buffer.size < size.max(1) {
            *buffer = self.tracker.kernargs.lock().allocate(size)?;
        }
        Ok(buffer.address)
    }

    /// Makes it pending for `work`, which the caller then submits.
    pub(crate) fn mark_pending(&self, work: PendingWork) {
        let mut current = self.state.work.lock();
        *current = work;
        self.state
            .generation
            .store(self.state.generation.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        drop(current);
        self.store(1);
        if !self.state.pending.swap(true, Ordering::AcqRel) {
            self.tracker.gpu.fault_state.unfinished.fetch_add(1, Ordering::Release);
        }
    }

    /// For the copy that it was last armed with.
    pub(crate) fn copy_handle(&self) -> CopyHandle {
        CopyHandle {
            state: Arc::clone(&self.state),
            generation: self.state.generation.load(Ordering::Relaxed),
        }
    }

    /// Makes it complete again when its work could not be submitted.
    pub(crate) fn cancel(&self) {
        self.store(0);
        self.mark_complete();
    }

    fn store(&self, value: i64) {
        // SAFETY: the signal is alive. Submitting its work orders this before the GPU's use.
        unsafe { (self.tracker.hsa.api.hsa_signal_store_relaxed)(self.state.handle, value) }
    }

    /// Records that its work has finished.
    pub(crate) fn mark_complete(&self) {
        *self.state.work.lock() = PendingWork::None;
        if self.state.pending.swap(false, Ordering::AcqRel) {
            self.tracker.gpu.fault_state.unfinished.fetch_sub(1, Ordering::Release);
        }
    }

    /// Whether it is pending for a packet whose place satisfies `test`.
    pub(crate) fn position_matches(&self, test: impl FnOnce(&PacketPosition) -> bool) -> bool {
        matches!(&*self.state.work.lock(), PendingWork::Packet { position, .. } if test(position))
    }

    /// Whether it has completed. `read` is asked for its value only if that is not known.
    fn observe(&self, read: impl FnOnce() -> i64) -> Result<bool> {
        let mut complete = !self.state.pending.load(Ordering::Acquire);
        if !complete && !fault::is_forked() {
            match read() {
                0 => {
                    self.mark_complete();
                    complete = true;
                }
                ..0 => self.tracker.record_failed_copy(&self.state),
                1.. => {}
            }
        }
        // Even if complete: a kernel can outlive its own memory fault.
        self.tracker.check().map(|()| complete)
    }
}

impl Signal for AmdSignal {
    fn poll(&self) -> Result<bool> {
        let complete = self.observe(|| self.tracker.value(&self.state))?;
        if !complete && self.state.polls.fetch_add(1, Ordering::Relaxed) >= POLLS_PER_COPY_CHECK {
            self.state.polls.store(0, Ordering::Relaxed);
            self.tracker.check_failed_copies()?;
        }
        Ok(complete)
    }

    fn sleep(&self) -> Result<bool> {
        let Tracker { hsa, sleep_ticks, .. } = *self.tracker;
        let wait = hsa.api.hsa_signal_wait_scacquire;
        // SAFETY: the signal is alive.
        let complete = self.observe(|| unsafe {
            wait(self.state.handle, Condition::LT, 1, sleep_ticks, WaitState::BLOCKED)
        })?;
        if !complete {
            self.tracker.check_failed_copies()?;
        }
        Ok(complete)
    }
}

impl Drop for AmdSignal {
    fn drop(&mut self) {
        // One that is still pending must not be handed out again.
        if self.tracker.has_failed() || self.poll().is_ok_and(|complete| !complete) {
            core::mem::forget(Arc::clone(&self.tracker));
        } else {
            self.tracker.signals.lock().spare.push(Arc::clone(&self.state));
        }
    }
}
