//! A queue is a thread that runs commands in order, and a signal is a flag that it raises.

use std::any::Any;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{mem, ptr, thread};

use offramp_core::hal::{Command, Launch, Queue, Signal};
use offramp_core::{Result, error};

use crate::module::Function;

const SLEEP: Duration = Duration::from_micros(50);

type Job = Box<dyn FnOnce() + Send>;

#[derive(Clone, Default)]
pub(crate) struct Flag(Arc<AtomicBool>);

impl Flag {
    fn of(signal: &dyn Signal) -> Result<Self> {
        let flag = (signal as &dyn Any).downcast_ref().cloned();
        flag.ok_or_else(|| error!(InvalidArgument, "the signal is another back end's"))
    }

    fn is_raised(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }
}

// SAFETY: the worker sets it after the command, with release ordering.
unsafe impl Signal for Flag {
    fn poll(&self) -> Result<bool> {
        Ok(self.is_raised())
    }
}

pub(crate) struct Worker {
    jobs: mpsc::Sender<Job>,
    unfinished: Arc<AtomicUsize>,
}

impl Worker {
    pub(crate) fn start() -> Result<Self> {
        let (jobs, received) = mpsc::channel::<Job>();
        thread::Builder::new()
            .spawn(|| received.into_iter().for_each(|job| job()))
            .map_err(|cause| error!(Driver, "cannot start a queue's thread: {cause}"))?;
        Ok(Self { jobs, unfinished: Arc::default() })
    }
}

fn wait_until(condition: impl Fn() -> bool) {
    while !condition() {
        thread::sleep(SLEEP);
    }
}

/// Makes a job that calls the kernel.
///
/// # Safety
/// When the job runs, the kernel is loaded and is sound with the arguments.
unsafe fn call(launch: &Launch<'_>) -> Result<Job> {
    /// On x86_64, C passes six words in registers, and puts the rest on the stack in the layout of
    /// this struct. A function ignores the arguments that it does not take.
    #[repr(C)]
    struct Stacked([u64; 58]);
    type Entry = unsafe extern "sysv64" fn(u64, u64, u64, u64, u64, u64, Stacked);

    let function: Option<&Function> = (launch.kernel as &dyn Any).downcast_ref();
    let function = function.ok_or_else(|| error!(InvalidArgument, "the kernel is not ours"))?;
    let mut words = [0; 64];
    let used = words.get_mut(..launch.arguments.len());
    used.ok_or_else(|| error!(Unsupported, "a kernel takes at most 64 arguments"))?
        .copy_from_slice(launch.arguments);
    let [a, b, c, d, e, f, rest @ ..] = words;
    // SAFETY: a kernel is a C function whose parameters are all 64-bit words.
    let entry: Entry = unsafe { mem::transmute(function.entry as *const ()) };
    // SAFETY: the caller keeps the kernel loaded, and vouches for its arguments.
    Ok(Box::new(move || unsafe { entry(a, b, c, d, e, f, Stacked(rest)) }))
}

// SAFETY: one thread runs the commands in order, and raises a flag only after its command.
unsafe impl Queue for Worker {
    unsafe fn submit(
        &self,
        command: &Command<'_>,
        after: &[&dyn Signal],
        done: Option<&dyn Signal>,
    ) -> Result<()> {
        let work: Job = match *command {
            Command::Marker => Box::new(|| {}),
            // SAFETY: the caller keeps the kernel loaded until the command has finished, and
            // vouches for its arguments.
            Command::Launch(launch) => unsafe { call(launch) }?,
            // SAFETY: the caller keeps both ranges valid until the command has finished, and they
            // do not overlap.
            Command::Copy { to, from, size, .. } => Box::new(move || unsafe {
                ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, size);
            }),
            _ => return Err(error!(Unsupported, "the device does not take this command")),
        };
        let after = after.iter().map(|&signal| Flag::of(signal)).collect::<Result<Vec<_>>>()?;
        let done = done.map(Flag::of).transpose()?;
        let unfinished = Arc::clone(&self.unfinished);
        if let Some(done) = &done {
            done.0.store(false, Ordering::Relaxed);
        }
        unfinished.fetch_add(1, Ordering::Relaxed);
        let job = move || {
            wait_until(|| after.iter().all(Flag::is_raised));
            work();
            if let Some(done) = done {
                done.0.store(true, Ordering::Release);
            }
            unfinished.fetch_sub(1, Ordering::Release);
        };
        self.jobs.send(Box::new(job)).map_err(|_| error!(DeviceFault, "the queue has stopped"))
    }

    fn poll(&self) -> Result<bool> {
        Ok(self.unfinished.load(Ordering::Acquire) == 0)
    }

    fn wait(&self) -> Result<()> {
        wait_until(|| self.unfinished.load(Ordering::Acquire) == 0);
        Ok(())
    }
}
