//! Times one command with CUDA events.
//!
//! Two events around a kernel measure more than the kernel. On an idle stream the first completes
//! while the host is still in the launch call, and each event takes the GPU microseconds. So the
//! stream is [held back](crate::hold) until it has the command and its events. And a third event,
//! just before the first, shows how long an event takes, which is then subtracted.
//!
//! The driver records an event on the engine that ran the stream's last command. If that was a copy
//! engine, a kernel's time would include the change of engine, which takes about 7 µs on an H200.
//! A tiny upload goes through the compute engine, so one is put before such a kernel's events.

use alloc::sync::Arc;
use core::mem;
use core::ops::Range;
use core::time::Duration;

use offramp_core::hal::{Address, Direction};
use offramp_core::sync::Mutex;
use offramp_core::{Result, platform};

use crate::context::PrimaryContext;
use crate::driver::{Driver, call, get};
use crate::hold::Holds;
use crate::sys::{self, Handle};
use crate::transfer::Transfer;

/// If two events in a row are further apart than this, the GPU did other work between them.
const LONGEST_EVENT: Duration = Duration::from_micros(5);
/// The time that events count for starting a kernel, beyond their own. On an H200, Nsight Systems'
/// timestamps leave out 0.9 µs, and Nsight Compute's none.
const KERNEL_START: Duration = Duration::from_nanos(700);
/// No command takes less than this, whatever the noise in the time of an event.
const SHORTEST_COMMAND: Duration = Duration::from_nanos(500);
/// The driver gives the time between events as an `f32`, which gets coarser as it grows. So the
/// event from which times are counted is replaced when it is this old.
const REFERENCE_LIFE: Duration = Duration::from_millis(250);

/// What the timers of one device share.
pub(crate) struct Clock {
    context: Arc<PrimaryContext>,
    /// `None` if the platform cannot start the thread that holds need.
    holds: Option<Arc<Holds>>,
    /// A word of device memory for the tiny uploads. It is `None` if the device was full.
    spare_word: Option<Address>,
    reference: Mutex<Reference>,
}

/// CUDA only tells the time between two events. This is the event that the others are compared to.
struct Reference {
    event: Handle,
    /// When it completed on the host's clock, once it has.
    time: Option<Duration>,
}

fn create_event(driver: &Driver) -> Result<Handle> {
    // SAFETY: the driver writes only the result.
    unsafe { get!(driver.cuEventCreate(_, 0)) }
}

/// The nanoseconds from one event to another, which may be negative. Both have completed.
fn nanoseconds_between(driver: &Driver, from: Handle, to: Handle) -> Option<i64> {
    let mut milliseconds = 0.0;
    // SAFETY: the callers own both events, and the driver writes only the result.
    let status = unsafe { (driver.cuEventElapsedTime)(&mut milliseconds, from, to) };
    (status == sys::SUCCESS).then_some((f64::from(milliseconds) * 1e6) as i64)
}

fn time_between(driver: &Driver, from: Handle, to: Handle) -> Option<Duration> {
    nanoseconds_between(driver, from, to).map(|it| Duration::from_nanos(it.max(0).cast_unsigned()))
}

impl Clock {
    pub(crate) fn new(context: &Arc<PrimaryContext>) -> Result<Self> {
        let driver = context.enter()?;
        let reference = Mutex::new(Reference { event: create_event(&driver)?, time: None });
        let holds = Holds::new(context).ok();
        // SAFETY: the driver writes only the result.
        let spare_word = unsafe { get!(driver.cuMemAlloc_v2(_, size_of::<u32>())) }.ok();
        Ok(Self { context: Arc::clone(context), holds, spare_word, reference })
    }

    /// When `event` completed on the host's clock, which is known to be within `bounds`. The event
    /// may be swapped for another that is free to be recorded again.
    ///
    /// Asking the GPU for the time would mean waiting for it. Instead the reference's time is
    /// corrected whenever it gives a result that is out of bounds, which also follows any drift.
    fn host_time(&self, event: &mut Handle, bounds: Range<Duration>) -> Duration {
        let reference = &mut *self.reference.lock();
        let since = |_| nanoseconds_between(&self.context.driver, reference.event, *event);
        let shifted = |time: Duration, by: i64| {
            Duration::from_nanos((time.as_nanos() as u64).saturating_add_signed(by))
        };
        let known = reference.time.zip(reference.time.and_then(since));
        let estimate = known.map_or(bounds.start, |(time, since)| shifted(time, since));
        let time = estimate.min(bounds.end).max(bounds.start);
        reference.time = Some(match known {
            Some((_, since)) if since < REFERENCE_LIFE.as_nanos() as i64 => shifted(time, -since),
            _ => {
                mem::swap(&mut reference.event, event);
                time
            }
        });
        time
    }
}

impl Drop for Clock {
    fn drop(&mut self) {
        let event = self.reference.get_mut().event;
        // SAFETY: the handle is not used again.
        self.context.best_effort(|driver| unsafe { (driver.cuEventDestroy_v2)(event) });
        if let Some(word) = self.spare_word {
            // SAFETY: every timer has gone, and each has outlived its command.
            self.context.best_effort(|driver| unsafe { (driver.cuMemFree_v2)(word) });
        }
    }
}

/// What a timer needs to know of its command.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Timed {
    #[default]
    Copy,
    KernelAfterKernel,
    KernelAfterCopy,
}

/// The two events that go before a timed command. The one after it is its signal's own.
pub(crate) struct Timer {
    clock: Arc<Clock>,
    marks: Mutex<Marks>,
}

#[derive(Default)]
struct Marks {
    /// The first of the two events, which only shows how long an event takes.
    extra: Handle,
    start: Handle,
    /// The host's time at which the GPU could first reach those events.
    released: Duration,
    /// If the stream was not held back: when the call that issued the command returned.
    issued: Option<Duration>,
    command: Timed,
}

impl Timer {
    pub(crate) fn new(clock: &Arc<Clock>) -> Result<Self> {
        let driver = clock.context.enter()?;
        let mut timer = Self { clock: Arc::clone(clock), marks: Mutex::default() };
        timer.marks.get_mut().extra = create_event(&driver)?;
        timer.marks.get_mut().start = create_event(&driver)?;
        Ok(timer)
    }

    /// Calls `issue`, which adds one command to `stream`, and then records the event `end`.
    ///
    /// # Safety
    /// The stream and the event are alive and of this context, and `self` outlives the command.
    pub(crate) unsafe fn around(
        &self,
        stream: Handle,
        end: Handle,
        command: Timed,
        issue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Clock { context, holds, spare_word, .. } = &*self.clock;
        let driver = context.enter()?;
        let marks = &mut *self.marks.lock();
        let now = || platform::current().now();
        marks.released = now();
        marks.issued = None;
        marks.command = command;
        // SAFETY: the caller keeps the stream and the events alive, and the context is current. The
        // clock keeps both ends of the upload, whose value nothing reads.
        unsafe {
            if let (Timed::KernelAfterCopy, Some(holds), &Some(to)) = (command, holds, spare_word) {
                let (from, size) = (holds.unused_word(), size_of::<u32>());
                Transfer { direction: Direction::Upload, to, from, size }.issue(&driver, stream)?;
            }
            let hold = holds.as_ref().and_then(|holds| holds.hold(stream));
            call!(driver.cuEventRecord(marks.extra, stream))?;
            call!(driver.cuEventRecord(marks.start, stream))?;
            issue()?;
            let was_held = hold.as_ref().is_some_and(|hold| hold.has_lasted());
            // If the stream is idle, the call has blocked until the command had run.
            if !was_held && (driver.cuStreamQuery)(stream) == sys::NOT_READY {
                marks.issued = Some(now());
            }
            call!(driver.cuEventRecord(end, stream))?;
            if was_held {
                marks.released = now();
            }
        }
        Ok(())
    }

    /// When the command ran. The event `end` has completed.
    pub(crate) fn read(&self, end: Handle) -> Option<Range<Duration>> {
        let driver = self.clock.context.enter().ok()?;
        let marks = &mut *self.marks.lock();
        let event_cost = time_between(&driver, marks.extra, marks.start)?.min(LONGEST_EVENT);
        let whole = time_between(&driver, marks.start, end)?;
        let latest = platform::current().now().saturating_sub(whole);
        let start = self.clock.host_time(&mut marks.start, marks.released..latest);
        let cost =
            if marks.command == Timed::Copy { event_cost } else { event_cost + KERNEL_START };
        let end = start + whole.saturating_sub(cost).max(whole.min(SHORTEST_COMMAND));
        Some(marks.issued.filter(|&issued| issued < end).map_or(start, |it| it.max(start))..end)
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let Marks { extra, start, .. } = *self.marks.get_mut();
        for event in [extra, start].into_iter().filter(|&event| event != Handle::default()) {
            // SAFETY: the handle is not used again.
            self.clock.context.best_effort(|driver| unsafe { (driver.cuEventDestroy_v2)(event) });
        }
    }
}
