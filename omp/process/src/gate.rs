//! Counts the threads that are inside the runtime, and keeps others out while the process exits.
//!
//! A driver, or the host's OpenMP runtime, crashes if it shuts down while a thread is inside it. So
//! once the program's own exit handlers have run, the gate is closed: every other thread blocks at
//! the start of its next construct or routine. A library's destructor may wait for such a thread,
//! though. To avoid a deadlock, a blocked thread goes on if the exiting thread is waiting for it.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};

use offramp_core::platform;
use offramp_core::sync::Backoff;
use offramp_omp::{Device, Runtime};

use crate::thread::{self, may_be_waiting_for_this_thread};

/// How long the exit waits for calls that are under way. A kernel may run for much longer, and the
/// exit does not wait for it.
const TIME_TO_LEAVE: Duration = Duration::from_millis(100);
/// A destructor that polls for a blocked thread cannot be told from one that is merely slow. So a
/// blocked thread may make one call after this long. It is long enough that the call seldom
/// coincides with the host runtime's shutdown.
const LONGEST_BLOCK: Duration = Duration::from_millis(730);
/// How often a blocked thread checks whether it may go on.
const RECHECK: Duration = Duration::from_millis(5);
const COUNTERS: usize = 16;

const UNDECIDED: u8 = 0;
/// A call was under way when the gate closed, or a thread has tried to enter since.
const KEPT: u8 = 1;
/// The drivers' exit handlers are running, or have run.
const SHUT_DOWN: u8 = 2;

/// A counter with a cache line to itself.
#[repr(align(64))]
struct Counter(AtomicUsize);

/// The state of the gate. It is open until the exit closes it, and never opens again.
pub(crate) struct Gate {
    /// The calls that are under way. Threads use different counters, so that they do not contend.
    active_calls: [Counter; COUNTERS],
    /// How many threads have ever made a call.
    threads_seen: AtomicUsize,
    /// What becomes of the drivers: [`UNDECIDED`], [`KEPT`] or [`SHUT_DOWN`]. It changes only once.
    drivers: AtomicU8,
    /// The id of the thread that closed the gate, or zero while it is open.
    exiting_thread: AtomicU32,
    /// The host's OpenMP runtime has probably shut down.
    host_runtime_gone: AtomicBool,
}

/// Who is calling into the runtime.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    /// The program, directly.
    Program,
    /// A deferred task. The host runtime waits for those when it shuts down, so the exit must not
    /// block them.
    DeferredTask,
}

struct ThreadState {
    /// Which of the gate's counters this thread uses.
    counter: Cell<Option<&'static AtomicUsize>>,
    /// How many calls this thread is inside.
    depth: Cell<usize>,
    /// A closed gate lets this thread in: it is the exiting thread, or it runs a deferred task.
    is_exempt: Cell<bool>,
}

thread_local! {
    static THREAD: ThreadState = const {
        ThreadState { counter: Cell::new(None), depth: Cell::new(0), is_exempt: Cell::new(false) }
    };
    static IS_STARTING_DRIVER: Cell<bool> = const { Cell::new(false) };
}

/// Counts this thread as inside the runtime until it is dropped.
pub struct ActiveCall {
    counter: &'static AtomicUsize,
    was_exempt: bool,
    /// The call is on another thread than the exit, which has shut the drivers down already.
    pub(crate) is_too_late: bool,
    _not_send: PhantomData<*const ()>,
}

impl Drop for ActiveCall {
    #[inline]
    fn drop(&mut self) {
        self.counter.fetch_sub(1, SeqCst);
        THREAD.with(|thread| {
            thread.depth.set(thread.depth.get() - 1);
            thread.is_exempt.set(self.was_exempt);
        });
    }
}

/// Whether this thread is inside a construct or routine. During the exit, that means that a signal
/// handler or a kernel called `exit`. The thread may then hold any of the runtime's locks.
pub(crate) fn is_in_call() -> bool {
    THREAD.with(|thread| thread.depth.get() > 0)
}

/// Whether this thread is inside [`while_starting_driver`].
pub(crate) fn is_starting_driver() -> bool {
    IS_STARTING_DRIVER.get()
}

/// Calls `start`, which starts a driver. The driver then calls functions that the front end
/// intercepts, and those need to know that the call is not the program's.
pub(crate) fn while_starting_driver<T>(start: impl FnOnce() -> T) -> T {
    IS_STARTING_DRIVER.set(true);
    let started = start();
    IS_STARTING_DRIVER.set(false);
    started
}

impl Gate {
    pub(crate) const fn new() -> Self {
        Self {
            active_calls: [const { Counter(AtomicUsize::new(0)) }; COUNTERS],
            threads_seen: AtomicUsize::new(0),
            drivers: AtomicU8::new(UNDECIDED),
            exiting_thread: AtomicU32::new(0),
            host_runtime_gone: AtomicBool::new(false),
        }
    }

    /// Returns once this thread may use the host runtime and the devices.
    #[inline]
    pub(crate) fn enter(&'static self, caller: Caller) -> ActiveCall {
        THREAD.with(|thread| {
            let was_exempt = thread.is_exempt.get();
            thread.is_exempt.set(was_exempt || caller == Caller::DeferredTask);
            let is_outermost = thread.depth.replace(thread.depth.get() + 1) == 0;
            let next = || &self.active_calls[self.threads_seen.fetch_add(1, Relaxed) % COUNTERS].0;
            let counter = thread.counter.get().unwrap_or_else(next);
            thread.counter.set(Some(counter));
            // Count the call before looking at the gate. Then either `close` sees this call, or
            // this call sees that the gate is closed.
            counter.fetch_add(1, SeqCst);
            let is_late = self.is_closed() && is_outermost && !was_exempt;
            let is_too_late = is_late && self.decide(KEPT) == SHUT_DOWN;
            if is_late && caller == Caller::Program {
                counter.fetch_sub(1, SeqCst);
                self.block(|time| time > LONGEST_BLOCK && !self.host_runtime_gone.load(SeqCst));
                counter.fetch_add(1, SeqCst);
            }
            ActiveCall { counter, was_exempt, is_too_late, _not_send: PhantomData }
        })
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.exiting_thread.load(SeqCst) != 0
    }

    /// Keeps other threads out from now on, and gives those that are inside a moment to leave.
    pub(crate) fn close(&self, runtime: &Runtime) {
        THREAD.with(|thread| thread.is_exempt.set(true));
        self.exiting_thread.store(thread::current_id(), SeqCst);
        let calls = || self.active_calls.iter().map(|it| it.0.load(SeqCst)).sum::<usize>();
        if calls() > 0 {
            self.decide(KEPT);
        }
        let own_calls = THREAD.with(|thread| thread.depth.get());
        let mut backoff = Backoff::new(TIME_TO_LEAVE);
        while calls() > own_calls && backoff.spin() {}
        // Each memory pool has a thread that frees unused memory, and that calls the driver too.
        for context in runtime.known_devices().filter_map(Device::started_context) {
            while !context.stop_trimming() && backoff.spin() {}
        }
    }

    /// Settles what becomes of the drivers, unless that is settled. Returns the outcome.
    #[cold]
    fn decide(&self, wish: u8) -> u8 {
        self.drivers.compare_exchange(UNDECIDED, wish, SeqCst, SeqCst).err().unwrap_or(wish)
    }

    /// After [`close`](Self::close), says whether the drivers are to shut down, which they are not if
    /// some thread is still offloading. A thread may be between two calls, so this waits a moment
    /// if any other thread has ever made one.
    pub(crate) fn lets_drivers_shut_down(&self) -> bool {
        let has_called = THREAD.with(|thread| thread.counter.get().is_some());
        let others_have_called = self.threads_seen.load(Relaxed) > has_called.into();
        if others_have_called && self.drivers.load(SeqCst) == UNDECIDED {
            platform::current().sleep(2 * RECHECK);
        }
        self.decide(SHUT_DOWN) == SHUT_DOWN
    }

    /// Stops letting blocked threads in after [`LONGEST_BLOCK`]. The usual link order runs the host
    /// runtime's destructor right before the front end's, from which this is called.
    pub(crate) fn note_host_runtime_gone(&self) {
        self.host_runtime_gone.store(true, SeqCst);
    }

    /// Called before a failure is reported. If another thread has closed the gate, the failure may
    /// be only a result of the shutdown, and must not change the program's exit status. So this
    /// blocks, unless the exiting thread is waiting for this one.
    pub(crate) fn block_if_shut_down(&self) {
        if self.is_closed() && !THREAD.with(|thread| thread.is_exempt.get()) {
            self.block(|_| false);
        }
    }

    /// Sleeps until the exiting thread may be waiting for this one, or until `is_enough` accepts
    /// the time slept.
    #[cold]
    fn block(&self, is_enough: impl Fn(Duration) -> bool) {
        let began = Instant::now();
        let is_awaited = || may_be_waiting_for_this_thread(self.exiting_thread.load(SeqCst));
        while !is_awaited() && !is_enough(began.elapsed()) {
            platform::current().sleep(RECHECK);
        }
    }
}
