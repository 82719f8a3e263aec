//! A pool of threads that run kernels, for callers that must not run a kernel on their own thread.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::time::Duration;

use offramp_core::platform::{self, linux};
use offramp_core::sync::Mutex;
use offramp_core::{Result, Settings, error};

use crate::stack;

/// Stack sizes are rounded up to a multiple of this, so that callers whose stacks differ a little
/// can share workers.
const STACK_UNIT: usize = 1 << 20;
/// How long a thread polls before it sleeps. Sleeping and being woken would cost about as much.
const SPIN: Duration = Duration::from_micros(50);

type Job<'a> = &'a (dyn Fn() + Sync);

/// A pool of worker threads, which grows to as many as have ever been busy at once.
///
/// The threads never end, because a runtime may shut down when a thread that it knows ends. libomp
/// does that with its helper threads. They do not hold up the process's exit.
pub struct Workers {
    idle: Mutex<Vec<Arc<Worker>>>,
    min_stack: usize,
}

#[derive(Default)]
struct Worker {
    /// The process that has the thread. A forked child inherits the pool, but none of its threads.
    process: u32,
    stack_size: usize,
    /// Points to the current `Job`, on the stack of the thread that is waiting for it.
    job: AtomicPtr<c_void>,
    posted: Handoff,
    finished: Handoff,
}

impl Workers {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self { idle: Mutex::default(), min_stack: settings.stack_size.unwrap_or(0) }
    }

    /// Calls `job` on a worker that runs nothing else meanwhile, and waits for it to finish.
    ///
    /// The worker has as much stack as this thread, and at least [`Settings::stack_size`]. A panic
    /// in `job` aborts the process.
    pub fn run(&self, job: &(dyn Fn() + Sync)) -> Result<()> {
        self.run_with_stack(0, job)
    }

    /// Like [`run`](Self::run), but the worker also has at least `bytes` of stack.
    #[doc(hidden)]
    pub fn run_with_stack(&self, bytes: usize, job: &(dyn Fn() + Sync)) -> Result<()> {
        let bytes = bytes.max(self.min_stack).max(stack::size());
        let process = std::process::id();
        let fits = |worker: &Arc<Worker>| worker.stack_size >= bytes && worker.process == process;
        let mut idle = self.idle.lock();
        let fitting = idle.iter().rposition(fits).map(|position| idle.remove(position));
        drop(idle);
        let worker = fitting.map_or_else(|| Self::start_worker(bytes), Ok)?;
        worker.job.store((&raw const job).cast_mut().cast(), Ordering::Relaxed);
        worker.posted.send();
        worker.finished.receive();
        self.idle.lock().push(worker);
        Ok(())
    }

    /// Starts a thread with at least `bytes` of stack.
    #[cold]
    fn start_worker(bytes: usize) -> Result<Arc<Worker>> {
        let stack_size = bytes.div_ceil(STACK_UNIT).saturating_mul(STACK_UNIT);
        let worker =
            Arc::new(Worker { process: std::process::id(), stack_size, ..Worker::default() });
        let own = Arc::clone(&worker);
        let started =
            linux::spawn("offramp-kernel", Some(stack_size), Box::new(move || own.run_jobs()));
        started.map(|()| worker).map_err(|cause| {
            error!(
                OutOfMemory,
                "cannot start a thread with {stack_size} bytes of stack for a kernel: {cause}; \
                 check `ulimit -a`, OMP_STACKSIZE and LIBOMPTARGET_STACK_SIZE"
            )
        })
    }
}

impl Worker {
    /// The body of the worker's thread.
    fn run_jobs(&self) -> ! {
        loop {
            self.posted.receive();
            // SAFETY: `run_with_stack` stored a pointer to a `Job` before it sent `posted`, and
            // keeps that job alive until it has received `finished`.
            let job = unsafe { *self.job.load(Ordering::Relaxed).cast::<Job<'_>>() };
            job();
            self.finished.send();
        }
    }
}

/// Lets one thread wake one other, which then sees all that the first has written. It can be used
/// again after each `receive`.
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
        // Yield instead of spinning. Inside a parallel region every core is often busy, and the
        // sender may need ours.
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
