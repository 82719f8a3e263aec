//! Threads that run kernels for callers that must not run them themselves.
//!
//! They are plain pthreads. A `std::thread` registers thread-local destructors as it starts, which
//! waits for the loader's lock: a launch from a library's constructor would never return.

use std::ffi::c_void;
use std::io;
use std::mem::{self, MaybeUninit};
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::time::Duration;

use offramp_core::sync::Mutex;
use offramp_core::{Result, Settings, error, platform};

use crate::stack;

/// Stacks are multiples of this, so that callers whose own differ a little share workers.
const STACK_UNIT: usize = 1 << 20;
/// About what a sleep and a wake would cost.
const SPIN: Duration = Duration::from_micros(50);

type Job<'a> = &'a (dyn Fn() + Sync);

/// A pool with as many threads as have ever been busy at once.
///
/// They never end, and do not hold up the process's exit. A runtime may take the end of a thread
/// that it knows as its cue to shut down, as libomp does with its helper threads.
pub struct Workers {
    idle: Mutex<Vec<&'static Worker>>,
    min_stack: usize,
    /// Read early: OpenMP may later bind the caller to one core, and a new thread inherits that.
    cpus: Option<libc::cpu_set_t>,
}

struct Worker {
    /// A child of `fork` has the pool and none of its threads.
    process: u32,
    stack_size: usize,
    cpus: Option<libc::cpu_set_t>,
    job: AtomicPtr<c_void>,
    posted: Handoff,
    finished: Handoff,
}

impl Workers {
    pub(crate) fn new(settings: &Settings) -> Self {
        // SAFETY: all zeros is an empty set, and the call is told its size.
        let cpus = unsafe {
            let mut cpus: libc::cpu_set_t = mem::zeroed();
            (libc::sched_getaffinity(libc::getpid(), size_of_val(&cpus), &mut cpus) == 0)
                .then_some(cpus)
        };
        Self { idle: Mutex::default(), min_stack: settings.stack_size.unwrap_or(0), cpus }
    }

    pub(crate) fn cpu_count(&self) -> u32 {
        // SAFETY: counts the bits of an initialised set.
        self.cpus.map_or(1, |cpus| unsafe { libc::CPU_COUNT(&cpus) }.cast_unsigned())
    }

    /// Calls `job` on a thread that runs nothing else meanwhile, and returns when it has. That thread
    /// has as much stack as this one, and at least [`Settings::stack_size`]. A panic in `job` aborts
    /// the process.
    pub fn run(&self, job: &(dyn Fn() + Sync)) -> Result<()> {
        self.run_with_stack(0, job)
    }

    /// As [`run`](Self::run), and the thread also has at least `bytes` of stack.
    pub fn run_with_stack(&self, bytes: usize, job: &(dyn Fn() + Sync)) -> Result<()> {
        let bytes = bytes.max(self.min_stack).max(stack::size());
        let process = std::process::id();
        let fits = |worker: &&Worker| worker.stack_size >= bytes && worker.process == process;
        let mut idle = self.idle.lock();
        let fitting = idle.iter().rposition(fits).map(|position| idle.remove(position));
        drop(idle);
        let worker = fitting.map_or_else(|| self.start_worker(bytes), Ok)?;
        worker.job.store((&raw const job).cast_mut().cast(), Ordering::Relaxed);
        worker.posted.send();
        worker.finished.receive();
        self.idle.lock().push(worker);
        Ok(())
    }

    #[cold]
    fn start_worker(&self, bytes: usize) -> Result<&'static Worker> {
        let stack_size = bytes.div_ceil(STACK_UNIT).saturating_mul(STACK_UNIT);
        let worker = Box::into_raw(Box::new(Worker {
            process: std::process::id(),
            stack_size,
            cpus: self.cpus,
            job: AtomicPtr::default(),
            posted: Handoff::default(),
            finished: Handoff::default(),
        }));
        let mut attributes = MaybeUninit::uninit();
        let mut thread = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the attributes are initialised first. The worker is freed only if no thread has it.
        unsafe {
            libc::pthread_attr_init(attributes);
            libc::pthread_attr_setstacksize(attributes, stack_size);
            libc::pthread_attr_setdetachstate(attributes, libc::PTHREAD_CREATE_DETACHED);
            let status = platform::without_signals(|| {
                libc::pthread_create(thread.as_mut_ptr(), attributes, worker_loop, worker.cast())
            });
            libc::pthread_attr_destroy(attributes);
            if status == 0 {
                return Ok(&*worker);
            }
            drop(Box::from_raw(worker));
            Err(error!(
                OutOfMemory,
                "cannot start a thread with {} bytes of stack for a kernel: {}; check `ulimit -a`, \
                 OMP_STACKSIZE and LIBOMPTARGET_STACK_SIZE",
                stack_size,
                io::Error::from_raw_os_error(status)
            ))
        }
    }
}

extern "C" fn worker_loop(worker: *mut c_void) -> *mut c_void {
    // SAFETY: `start_worker` gave this thread a worker that is never freed.
    let worker = unsafe { &*worker.cast::<Worker>() };
    // SAFETY: the name is short and ends in a NUL, and the set's size is given.
    unsafe {
        libc::pthread_setname_np(libc::pthread_self(), c"offramp-kernel".as_ptr());
        if let Some(cpus) = &worker.cpus {
            libc::sched_setaffinity(0, size_of_val(cpus), ptr::from_ref(cpus));
        }
    }
    loop {
        worker.posted.receive();
        // SAFETY: `run` keeps the job alive until it has taken `finished`.
        let job = unsafe { *worker.job.load(Ordering::Relaxed).cast::<Job<'_>>() };
        job();
        worker.finished.send();
    }
}

/// Passed from one thread to one other, along with all that the first has written.
#[derive(Default)]
struct Handoff(AtomicU32);

impl Handoff {
    const EMPTY: u32 = 0;
    const RECEIVER_ASLEEP: u32 = 1;
    const SENT: u32 = 2;

    fn send(&self) {
        if self.0.swap(Self::SENT, Ordering::Release) == Self::RECEIVER_ASLEEP {
            platform::current().wake(&self.0);
        }
    }

    fn receive(&self) {
        let platform = platform::current();
        let deadline = platform.now() + SPIN;
        // Yielding, since a caller inside a parallel region often leaves the other side no core.
        while self.0.load(Ordering::Relaxed) != Self::SENT && platform.now() < deadline {
            platform.yield_now();
        }
        while self.0.swap(Self::RECEIVER_ASLEEP, Ordering::Acquire) != Self::SENT {
            platform.wait(&self.0, Self::RECEIVER_ASLEEP);
        }
        self.0.store(Self::EMPTY, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    #[test]
    fn one_caller_reuses_one_other_thread_asleep_or_not() {
        let workers = Workers::new(&Settings::default());
        let seen = Mutex::new(Vec::new());
        for round in 0..200 {
            let pause = || thread::sleep(if round % 10 == 0 { SPIN * 4 } else { Duration::ZERO });
            pause();
            let job = || {
                pause();
                seen.lock().push(thread::current().id());
            };
            workers.run(&job).unwrap();
            assert_eq!(seen.lock().len(), round + 1);
        }
        let threads: HashSet<_> = seen.into_inner().into_iter().collect();
        assert!(threads.len() == 1 && !threads.contains(&thread::current().id()));
    }

    #[test]
    fn jobs_that_wait_for_each_other_each_get_a_thread() {
        let workers = Workers::new(&Settings::default());
        let all = Barrier::new(8);
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| workers.run(&|| _ = all.wait()).unwrap());
            }
        });
        assert_eq!(workers.idle.lock().len(), 8);
    }

    #[test]
    fn a_stack_that_cannot_be_had_names_the_setting() {
        let mut settings = Settings::default();
        settings.stack_size = Some(1 << 60);
        let error = Workers::new(&settings).run(&|| unreachable!()).unwrap_err();
        assert!(error.to_string().contains("LIBOMPTARGET_STACK_SIZE"), "{error}");
    }
}
