//! Which threads are inside the runtime, and keeping them out while the process ends.
//!
//! Neither a driver nor libomp survives shutting down under a thread that is in it. So once the
//! program's own exit handlers have run, every thread but the exiting one is held at the entrance.
//! A library's destructor may wait for such a thread, and then the thread goes on.

use std::cell::Cell;
use std::fs;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::time::{Duration, Instant};

use offramp_core::platform;
use offramp_core::sync::Backoff;
use offramp_omp::Device;

use crate::process::runtime;

/// The time that threads get to leave. A kernel may run for much longer, and is not waited for.
const TIME_TO_LEAVE: Duration = Duration::from_millis(100);
/// A destructor that polls for a thread looks like one that is merely slow. So a held thread makes
/// one call after this time, which is long enough for that call seldom to meet libomp's shutdown.
const LONGEST_HOLD: Duration = Duration::from_millis(730);
const RECHECK: Duration = Duration::from_millis(5);

/// A count with a cache line to itself.
#[repr(align(64))]
struct Count(AtomicUsize);

/// The calls under way. Threads are spread over several counts, so that they do not contend.
static VISITS: [Count; 16] = [const { Count(AtomicUsize::new(0)) }; 16];
/// How many threads have ever made a call.
static VISITORS: AtomicUsize = AtomicUsize::new(0);
/// The exit has met a thread inside, or one that wants to come in.
static IS_WANTED: AtomicBool = AtomicBool::new(false);
/// The id of the exiting thread, from when others are kept out.
static EXITING_THREAD: AtomicI32 = AtomicI32::new(0);
static LIBOMP_MAY_BE_GONE: AtomicBool = AtomicBool::new(false);

struct Thread {
    count: Cell<Option<&'static AtomicUsize>>,
    depth: Cell<usize>,
    /// It is the exiting thread, or it runs a deferred task, for which libomp waits as it ends.
    is_exempt: Cell<bool>,
}

thread_local! {
    static THREAD: Thread =
        const { Thread { count: Cell::new(None), depth: Cell::new(0), is_exempt: Cell::new(false) } };
}

impl Thread {
    fn count(&self) -> &'static AtomicUsize {
        let next = || &VISITS[VISITORS.fetch_add(1, Relaxed) % VISITS.len()].0;
        let count = self.count.get().unwrap_or_else(next);
        self.count.set(Some(count));
        count
    }
}

/// This thread's stay in the runtime, for one construct or routine.
pub(crate) struct ActiveCall {
    was_exempt: bool,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl ActiveCall {
    /// Returns once this thread may use libomp and the devices.
    #[inline]
    pub(crate) fn begin(is_deferred: bool) -> Self {
        THREAD.with(|thread| {
            let was_exempt = thread.is_exempt.replace(thread.is_exempt.get() || is_deferred);
            let is_outermost = thread.depth.replace(thread.depth.get() + 1) == 0;
            // Counted first: either the exit sees this thread, or this thread sees the exit.
            thread.count().fetch_add(1, SeqCst);
            if is_closed() && is_outermost && !thread.is_exempt.get() {
                IS_WANTED.store(true, SeqCst);
                thread.count().fetch_sub(1, SeqCst);
                hold(|held| held > LONGEST_HOLD && !LIBOMP_MAY_BE_GONE.load(SeqCst));
                thread.count().fetch_add(1, SeqCst);
            }
            Self { was_exempt, _stays_on_its_thread: PhantomData }
        })
    }
}

impl Drop for ActiveCall {
    #[inline]
    fn drop(&mut self) {
        THREAD.with(|thread| {
            thread.count().fetch_sub(1, SeqCst);
            thread.depth.set(thread.depth.get() - 1);
            thread.is_exempt.set(self.was_exempt);
        });
    }
}

/// Whether this thread is in the middle of a construct or routine. At exit that means that a signal
/// handler or a kernel called `exit`, and this thread may hold any of the runtime's locks.
pub(crate) fn is_inside() -> bool {
    THREAD.with(|thread| thread.depth.get() > 0)
}

pub(super) fn is_closed() -> bool {
    EXITING_THREAD.load(SeqCst) != 0
}

/// Keeps other threads out from now on, and gives those inside a moment to leave.
pub(super) fn close() {
    THREAD.with(|thread| thread.is_exempt.set(true));
    // SAFETY: takes nothing.
    EXITING_THREAD.store(unsafe { libc::gettid() }, SeqCst);
    let visits = || VISITS.iter().map(|count| count.0.load(SeqCst)).sum::<usize>();
    IS_WANTED.fetch_or(visits() > 0, SeqCst);
    let (own, mut backoff) = (THREAD.with(|it| it.depth.get()), Backoff::new(TIME_TO_LEAVE));
    while visits() > own && backoff.spin() {}
    // The threads that give unused memory back call the driver too.
    for context in runtime().known_devices().filter_map(Device::started_context) {
        while !context.stop_trimming() && backoff.spin() {}
    }
}

/// After [`close`], whether a thread is still at work. One that is between two calls gets a moment
/// to make the next.
pub(super) fn is_wanted() -> bool {
    let own = THREAD.with(|thread| thread.count.get().is_some());
    if VISITORS.load(Relaxed) > own.into() && !IS_WANTED.load(SeqCst) {
        platform::current().sleep(2 * RECHECK);
    }
    IS_WANTED.load(SeqCst)
}

/// A program's link order puts libomp's destructor right before this one.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_UNLOAD: extern "C" fn() = {
    extern "C" fn at_unload() {
        LIBOMP_MAY_BE_GONE.store(true, SeqCst);
    }
    at_unload
};

/// Comes before a failure stops the program. Once another thread is ending the process, the failure
/// may be no more than a result of that. So this returns only if that thread waits for this one.
pub(crate) fn block_if_shut_down() {
    if is_closed() && !THREAD.with(|thread| thread.is_exempt.get()) {
        hold(|_| false);
    }
}

/// Sleeps until the exit may be waiting for this thread, or the time held is enough for `is_over`.
#[cold]
fn hold(is_over: impl Fn(Duration) -> bool) {
    let began = Instant::now();
    while !exit_may_wait_for_this_thread() && !is_over(began.elapsed()) {
        platform::current().sleep(RECHECK);
    }
}

/// Whether the exiting thread is joining this one, or has long been in one wait that has no end.
fn exit_may_wait_for_this_thread() -> bool {
    /// Longer than a lock is contended for.
    const LONG: Duration = Duration::from_millis(50);
    thread_local! {
        static LAST: Cell<Option<(Wait, Instant)>> = const { Cell::new(None) };
    }
    let last = LAST.take();
    let Some(wait) = Wait::of(EXITING_THREAD.load(SeqCst)) else { return false };
    let (_, since) = last.filter(|(seen, _)| *seen == wait).unwrap_or((wait, Instant::now()));
    LAST.set(Some((wait, since)));
    // SAFETY: takes nothing.
    let own = unsafe { libc::gettid() } as u64;
    wait.joined_thread().map_or(since.elapsed() > LONG, |joined| joined == own)
}

/// A futex wait with no time limit.
#[derive(Clone, Copy, PartialEq)]
struct Wait {
    address: u64,
    operation: u64,
    value: u64,
}

impl Wait {
    /// The wait that a thread of this process is in, if any.
    fn of(thread: i32) -> Option<Self> {
        let text = fs::read_to_string(format!("/proc/self/task/{thread}/syscall")).ok()?;
        let mut words = text.split(' ');
        words.next().filter(|call| call.parse() == Ok(libc::SYS_futex))?;
        let mut argument = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
        let wait = Self { address: argument()?, operation: argument()?, value: argument()? };
        let time_limit = argument()?;
        (time_limit == 0).then_some(wait)
    }

    /// `pthread_join` waits on a word that holds the thread's id. The kernel wakes that word as a
    /// shared one, unlike those of a process's locks and condition variables.
    fn joined_thread(self) -> Option<u64> {
        (self.operation & libc::FUTEX_PRIVATE_FLAG as u64 == 0).then_some(self.value)
    }
}
