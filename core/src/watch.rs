//! Tells a thread that serves running kernels when there are any.

use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use crate::sync::Mutex;
use crate::{Event, Result, Stream, platform};

/// Work in flight, as one thread sees it that may not call the driver.
///
/// A driver can make every call wait behind one that waits for a kernel, so a thread that the
/// kernel needs must keep out of it. Work therefore counts as over once its own stream has seen it
/// finish. Work that fails counts until a later [`check`](Self::check) finds that out.
#[derive(Default)]
pub struct Watch {
    work: Mutex<Work>,
    /// Changes whenever the watching thread has a reason to wake.
    wakeups: AtomicU32,
    closed: AtomicBool,
}

#[derive(Default)]
struct Work {
    issuing: usize,
    issued: Vec<Event>,
}

impl Watch {
    /// Watches what `issue` adds to `stream`, from before the call, since issuing may block.
    pub fn follow(
        &self,
        stream: &mut dyn Stream,
        issue: impl FnOnce(&mut dyn Stream) -> Result<()>,
    ) -> Result<()> {
        self.work.lock().issuing += 1;
        self.wake();
        let event = issue(stream).and_then(|()| stream.record());
        if event.is_err() {
            // Some of the work may be running, and nothing marks its end.
            let _ = stream.synchronize();
        }
        let mut work = self.work.lock();
        work.issuing -= 1;
        work.issued.retain(Event::is_unfinished);
        event.map(|event| work.issued.push(event))
    }

    /// Asks the driver whether any of the work has failed. Not for the watching thread.
    pub fn check(&self) -> Result<()> {
        self.has_finished().map(drop)
    }

    /// Asks the driver whether all of the work has finished. Not for the watching thread.
    pub fn has_finished(&self) -> Result<bool> {
        let work = self.work.lock();
        let all_issued = work.issuing == 0;
        let pending: Vec<_> = work.issued.iter().filter(|it| it.is_unfinished()).cloned().collect();
        drop(work);
        pending.iter().try_fold(all_issued, |finished, event| Ok(event.poll()? && finished))
    }

    /// Whether any work may still be running. Never, once closed.
    pub fn is_busy(&self) -> bool {
        let mut work = self.work.lock();
        work.issued.retain(Event::is_unfinished);
        (work.issuing > 0 || !work.issued.is_empty()) && !self.is_closed()
    }

    /// Sleeps until there is work. False once closed.
    pub fn wait_for_work(&self) -> bool {
        loop {
            let wakeups = self.wakeups.load(Ordering::Acquire);
            if self.is_closed() {
                return false;
            }
            if self.is_busy() {
                return true;
            }
            platform::current().wait(&self.wakeups, wakeups);
        }
    }

    /// Ends the watch.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Release);
        self.wake();
    }

    /// Whether it has been ended.
    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }

    fn wake(&self) {
        self.wakeups.fetch_add(1, Ordering::Release);
        platform::current().wake(&self.wakeups);
    }
}
