//! Each device's primary context, and each thread's stack of current ones.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use offramp_testing_support::start_up;

use crate::heap::Heap;
use crate::pages::Pages;
use crate::settings::MAX_DEVICES;
use crate::status::{Result, Status};
use crate::stream::{Mark, Stream};
use crate::{counts, lock};

/// A primary context, from its first retain to its last release.
#[derive(Default)]
pub(crate) struct Context {
    pub(crate) device: usize,
    /// The kernel fault that every later call reports.
    pub(crate) fault: OnceLock<Status>,
    pub(crate) streams: Mutex<Vec<Arc<Stream>>>,
    /// One bit for each device whose memory kernels may touch.
    pub(crate) peers: AtomicU32,
    pub(crate) pages: Mutex<Pages>,
    pub(crate) heap: Mutex<Heap>,
    pub(crate) limits: Mutex<Limits>,
    /// What kernels have printed since the last flush.
    pub(crate) output: Mutex<Vec<u8>>,
    default_stream: OnceLock<Arc<Stream>>,
    destroyed: AtomicBool,
}

pub(crate) struct Limits {
    pub(crate) stack: usize,
    pub(crate) printf_buffer: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { stack: 1024, printf_buffer: 1 << 20 }
    }
}

/// A context, and the number of times that it is retained.
type Retained = (Arc<Context>, usize);

static PRIMARY: Mutex<[Option<Retained>; MAX_DEVICES]> = Mutex::new([const { None }; MAX_DEVICES]);

impl Context {
    pub(crate) fn retain(device: usize) {
        start_up::start_gpu(device);
        let create = || (Arc::new(Self { device, ..Self::default() }), 0);
        lock(&PRIMARY)[device].get_or_insert_with(create).1 += 1;
        counts::LIVE_CONTEXTS.add(1);
    }

    /// The last release makes the context's resources unusable, yet they still count as live.
    pub(crate) fn release(device: usize) -> Result {
        let mut primary = lock(&PRIMARY);
        let Some((_, retained)) = &mut primary[device] else {
            return Err(Status::INVALID_CONTEXT.because("the primary context is not retained"));
        };
        *retained -= 1;
        counts::LIVE_CONTEXTS.subtract(1);
        let last = primary[device].take_if(|(_, retained)| *retained == 0);
        drop(primary);
        if let Some((context, _)) = last {
            context.drain();
            lock(&context.heap).release();
            context.destroyed.store(true, Relaxed);
            lock(&context.streams).drain(..).for_each(|stream| stream.close());
        }
        Ok(())
    }

    pub(crate) fn of(device: usize) -> Option<Arc<Self>> {
        lock(&PRIMARY)[device].as_ref().map(|(context, _)| context.clone())
    }

    pub(crate) fn all() -> Vec<Arc<Self>> {
        lock(&PRIMARY).iter().flatten().map(|(context, _)| context.clone()).collect()
    }

    /// The calling thread's context, even if a kernel has faulted in it.
    pub(crate) fn current_even_if_faulted() -> Result<Arc<Self>> {
        let missing = || Status::INVALID_CONTEXT.because("this thread has no current context");
        let released = || Status::CONTEXT_IS_DESTROYED.because("the current context was released");
        Self::of(current_device().ok_or_else(missing)?).ok_or_else(released)
    }

    pub(crate) fn current() -> Result<Arc<Self>> {
        let context = Self::current_even_if_faulted()?;
        context.check()?;
        Ok(context)
    }

    pub(crate) fn is_destroyed(&self) -> bool {
        self.destroyed.load(Relaxed)
    }

    /// Fails once the context is released or a kernel has faulted in it.
    pub(crate) fn check(&self) -> Result {
        if self.is_destroyed() {
            return Err(Status::CONTEXT_IS_DESTROYED.because("the handle's context was released"));
        }
        self.fault.get().map_or(Ok(()), |&fault| Err(fault.into()))
    }

    /// Fails unless this context, which owns `what`, is the calling thread's.
    pub(crate) fn check_current(&self, what: &str) -> Result {
        match Self::current_even_if_faulted()?.device {
            device if device == self.device => Ok(()),
            device => Err(Status::INVALID_CONTEXT.because(format_args!(
                "the {what} belongs to device {}, but device {device}'s context is current",
                self.device
            ))),
        }
    }

    pub(crate) fn default_stream(self: &Arc<Self>) -> Arc<Stream> {
        self.default_stream.get_or_init(|| Stream::new(self, crate::stream::Role::Default)).clone()
    }

    /// Waits for all that is queued.
    pub(crate) fn drain(&self) {
        let marks: Vec<Mark> = lock(&self.streams).iter().map(Stream::mark).collect();
        marks.iter().for_each(Mark::hurry);
        self.flush_output();
    }

    /// Hands kernels' output to C's `stdout`. As in the real driver, only some calls do this.
    pub(crate) fn flush_output(&self) {
        unsafe extern "C" {
            static mut stdout: *mut libc::FILE;
        }
        let text = std::mem::take(&mut *lock(&self.output));
        if !text.is_empty() {
            // SAFETY: `text` is readable for its length, and the C library keeps `stdout` valid.
            unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), stdout) };
        }
    }
}

/// A fixed array has no destructor, so it outlasts the thread's other locals.
#[derive(Clone, Copy)]
struct Stack {
    devices: [u8; 31],
    depth: u8,
}

thread_local! {
    static STACK: Cell<Stack> = const { Cell::new(Stack { devices: [0; 31], depth: 0 }) };
}

pub(crate) fn current_device() -> Option<usize> {
    let stack = STACK.get();
    stack.devices[..stack.depth.into()].last().map(|&device| device.into())
}

pub(crate) fn push_current(device: usize) -> Result {
    let mut stack = STACK.get();
    let full = || Status::INVALID_VALUE.because("contexts are pushed and never popped");
    *stack.devices.get_mut(usize::from(stack.depth)).ok_or_else(full)? = device as u8;
    stack.depth += 1;
    STACK.set(stack);
    Ok(())
}

pub(crate) fn pop_current() -> Option<usize> {
    let device = current_device()?;
    let stack = STACK.get();
    STACK.set(Stack { depth: stack.depth - 1, ..stack });
    Some(device)
}
