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

use crate::fault::{self, Cause};
use crate::hsa::Hsa;
use crate::kernarg::{Buffer, Kernargs};
use crate::ring::Place;
use crate::topology::{Gpu, System};

/// A sleeper wakes this often to look for a fault, which completes no signal.
const WAKES_PER_SECOND: u64 = 50;
/// A signal that is polled in vain this often has the other signals checked for a failed copy.
const POLLS_PER_SWEEP: u32 = 1 << 14;
/// How long a wait for room polls before the polls are spaced out.
const ROOM_SPIN: Duration = Duration::from_micros(200);
const ROOM_POLLS_PER_SWEEP: u32 = 256;

/// The dependencies of a command that were pending when it was submitted: one barrier's worth.
pub(crate) type Dependencies = heapless::Vec<hsa_sys::Signal, 5>;

/// What a signal is pending for.
#[derive(Default)]
pub(crate) enum Work {
    #[default]
    None,
    Copy {
        size: usize,
    },
    Packet {
        place: Place,
        /// None for a marker.
        kernel: Option<Arc<str>>,
        after: Dependencies,
    },
}

/// An HSA signal, which is 1 while pending, 0 once complete and negative if its copy failed.
struct Cell {
    handle: hsa_sys::Signal,
    /// Cleared once the host has seen the 0, which saves asking again.
    pending: AtomicBool,
    polls: AtomicU32,
    work: Mutex<Work>,
    /// How often it has been armed. Changes only under the lock of `work`.
    uses: AtomicU64,
    arguments: Mutex<Buffer>,
}

/// Lets any thread ask after a copy, even once its signal has been reused or destroyed.
pub(crate) struct CopyTicket {
    cell: Arc<Cell>,
    uses: u64,
}

impl CopyTicket {
    /// `tracker` is any of the copy's GPU.
    pub(crate) fn has_finished(&self, tracker: &Tracker) -> bool {
        // While it is held, the signal cannot be settled, and so not reused or destroyed.
        let work = self.cell.work.lock();
        match *work {
            Work::Copy { size } if self.cell.uses.load(Ordering::Relaxed) == self.uses => {
                let value = tracker.value(&self.cell);
                if value < 0 {
                    tracker.gpu.alarm.raise(Cause::Copy { size });
                }
                value == 0
            }
            _ => true,
        }
    }
}

#[derive(Default)]
struct Cells {
    all: Vec<Arc<Cell>>,
    spare: Vec<Arc<Cell>>,
}

/// The signals of one device, through which it knows what is unfinished.
pub(crate) struct Tracker {
    pub(crate) hsa: &'static Hsa,
    pub(crate) gpu: &'static Gpu,
    sleep_ticks: u64,
    cells: Mutex<Cells>,
    kernargs: Mutex<Kernargs>,
    /// Worded once, so that every waiter reports the same.
    failure: Mutex<Option<Error>>,
}

impl Tracker {
    pub(crate) fn new(system: &'static System, gpu: &'static Gpu) -> Self {
        Self {
            hsa: &system.hsa,
            gpu,
            sleep_ticks: system.ticks_per_second / WAKES_PER_SECOND,
            cells: Mutex::default(),
            kernargs: Mutex::new(Kernargs::new(&system.hsa, gpu)),
            failure: Mutex::default(),
        }
    }

    pub(crate) fn signal(self: &Arc<Self>) -> Result<AmdSignal> {
        let spare = self.cells.lock().spare.pop();
        Ok(AmdSignal { cell: spare.map_or_else(|| self.create(), Ok)?, tracker: Arc::clone(self) })
    }

    fn create(&self) -> Result<Arc<Cell>> {
        fault::check_not_forked()?;
        let mut handle = hsa_sys::Signal::default();
        // SAFETY: an empty list of consumers means any.
        unsafe { call!(self.hsa, hsa_amd_signal_create(0, 0, null(), 0, &mut handle)) }?;
        let cell = Arc::new(Cell {
            handle,
            pending: AtomicBool::new(false),
            polls: AtomicU32::new(0),
            work: Mutex::default(),
            uses: AtomicU64::new(0),
            arguments: Mutex::default(),
        });
        self.cells.lock().all.push(Arc::clone(&cell));
        Ok(cell)
    }

    /// After a fault nothing says that the GPU has let go of anything, and the runtime may block
    /// on a stopped queue, so nothing is given back to it.
    pub(crate) fn has_failed(&self) -> bool {
        self.gpu.alarm.cause().is_some()
    }

    /// Fails once the GPU has.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.gpu.alarm.cause().map_or(Ok(()), |&cause| Err(self.failure(cause)))
    }

    /// As [`check`](Self::check), after looking for a failed copy. No callback reports one, and it
    /// stalls whatever shares a queue or an engine with its dependents, in any stream.
    fn sweep(&self) -> Result<()> {
        for cell in self.cells.lock().all.iter().filter(|it| it.pending.load(Ordering::Acquire)) {
            if matches!(*cell.work.lock(), Work::Copy { .. }) && self.value(cell) < 0 {
                self.raise_failed_copy(cell);
            }
        }
        self.check()
    }

    /// Polls for room in a ring until `look` finds it, or the GPU fails.
    pub(crate) fn wait_until<T>(&self, mut look: impl FnMut() -> Option<T>) -> Result<T> {
        let (mut backoff, mut polls) = (Backoff::new(ROOM_SPIN), 0);
        loop {
            if let Some(found) = look() {
                return Ok(found);
            }
            polls = (polls + 1) % ROOM_POLLS_PER_SWEEP;
            if polls == 0 { self.sweep() } else { self.check() }?;
            backoff.pause();
        }
    }

    fn value(&self, cell: &Cell) -> i64 {
        // SAFETY: signals live as long as the tracker.
        unsafe { (self.hsa.api.hsa_signal_load_scacquire)(cell.handle) }
    }

    #[cold]
    fn raise_failed_copy(&self, cell: &Cell) {
        let size = if let Work::Copy { size } = *cell.work.lock() { size } else { 0 };
        self.gpu.alarm.raise(Cause::Copy { size });
    }

    #[cold]
    fn failure(&self, cause: Cause) -> Error {
        if let Cause::Forked = cause {
            return cause.error(self.hsa, &[]);
        }
        let word = || {
            let queue = if let Cause::Queue { queue, .. } = cause { Some(queue) } else { None };
            let kernels = self.running_kernels(queue);
            cause.error(self.hsa, &kernels.iter().map(String::as_str).collect::<Vec<_>>())
        };
        self.failure.lock().get_or_insert_with(word).clone()
    }

    /// The unfinished kernels whose dependencies have finished, on one queue or on all.
    fn running_kernels(&self, queue: Option<usize>) -> Vec<String> {
        let cells = self.cells.lock();
        let unfinished = cells.all.iter().filter(|cell| cell.pending.load(Ordering::Acquire));
        let mut unfinished: Vec<_> = unfinished.filter(|cell| self.value(cell) != 0).collect();
        unfinished.sort_unstable_by_key(|cell| cell.handle.handle);
        let is_unfinished = |signal: &hsa_sys::Signal| {
            unfinished.binary_search_by_key(&signal.handle, |cell| cell.handle.handle).is_ok()
        };
        let name_if_running = |cell: &&Arc<Cell>| match &*cell.work.lock() {
            Work::Packet { place, kernel: Some(name), after }
                if queue.is_none_or(|queue| queue == place.queue())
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
            for cell in &self.cells.get_mut().all {
                (self.hsa.api.hsa_signal_destroy)(cell.handle);
            }
            self.kernargs.get_mut().free();
        }
    }
}

pub(crate) struct AmdSignal {
    cell: Arc<Cell>,
    tracker: Arc<Tracker>,
}

impl AmdSignal {
    pub(crate) fn of(signal: &dyn Signal) -> Result<&Self> {
        (signal as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| error!(InvalidArgument, "the signal is not an AMD GPU's"))
    }

    pub(crate) fn handle(&self) -> hsa_sys::Signal {
        self.cell.handle
    }

    /// At least `size` bytes for the arguments of the launch that this signal will track.
    pub(crate) fn argument_buffer(&self, size: usize) -> Result<Address> {
        let mut buffer = self.cell.arguments.lock();
        if buffer.size < size.max(1) {
            *buffer = self.tracker.kernargs.lock().cut(size)?;
        }
        Ok(buffer.address)
    }

    /// Makes it pending for `work`, which the caller then submits.
    pub(crate) fn arm(&self, work: Work) {
        let mut current = self.cell.work.lock();
        *current = work;
        self.cell.uses.store(self.cell.uses.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        drop(current);
        self.store(1);
        if !self.cell.pending.swap(true, Ordering::AcqRel) {
            self.tracker.gpu.alarm.unfinished.fetch_add(1, Ordering::Release);
        }
    }

    /// For the copy that it was last armed with.
    pub(crate) fn ticket(&self) -> CopyTicket {
        CopyTicket { cell: Arc::clone(&self.cell), uses: self.cell.uses.load(Ordering::Relaxed) }
    }

    /// Makes it complete again when its work could not be submitted.
    pub(crate) fn disarm(&self) {
        self.store(0);
        self.settle();
    }

    fn store(&self, value: i64) {
        // SAFETY: the signal is alive. Submitting its work orders this before the GPU's use.
        unsafe { (self.tracker.hsa.api.hsa_signal_store_relaxed)(self.cell.handle, value) }
    }

    /// Records that its work has finished.
    pub(crate) fn settle(&self) {
        *self.cell.work.lock() = Work::None;
        if self.cell.pending.swap(false, Ordering::AcqRel) {
            self.tracker.gpu.alarm.unfinished.fetch_sub(1, Ordering::Release);
        }
    }

    /// Whether it is pending for a packet whose place satisfies `test`.
    pub(crate) fn is_at(&self, test: impl FnOnce(&Place) -> bool) -> bool {
        matches!(&*self.cell.work.lock(), Work::Packet { place, .. } if test(place))
    }

    /// Whether it has completed. `read` is asked for its value only if that is not known.
    fn observe(&self, read: impl FnOnce() -> i64) -> Result<bool> {
        let mut complete = !self.cell.pending.load(Ordering::Acquire);
        if !complete && !fault::is_forked() {
            match read() {
                0 => {
                    self.settle();
                    complete = true;
                }
                ..0 => self.tracker.raise_failed_copy(&self.cell),
                1.. => {}
            }
        }
        // Even if complete: a kernel can outlive its own memory fault.
        self.tracker.check().map(|()| complete)
    }
}

impl Signal for AmdSignal {
    fn poll(&self) -> Result<bool> {
        let complete = self.observe(|| self.tracker.value(&self.cell))?;
        if !complete && self.cell.polls.fetch_add(1, Ordering::Relaxed) >= POLLS_PER_SWEEP {
            self.cell.polls.store(0, Ordering::Relaxed);
            self.tracker.sweep()?;
        }
        Ok(complete)
    }

    fn sleep(&self) -> Result<bool> {
        let Tracker { hsa, sleep_ticks, .. } = *self.tracker;
        let wait = hsa.api.hsa_signal_wait_scacquire;
        // SAFETY: the signal is alive.
        let complete = self.observe(|| unsafe {
            wait(self.cell.handle, Condition::LT, 1, sleep_ticks, WaitState::BLOCKED)
        })?;
        if !complete {
            self.tracker.sweep()?;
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
            self.tracker.cells.lock().spare.push(Arc::clone(&self.cell));
        }
    }
}
