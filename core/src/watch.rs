//! Tells the RPC server's thread when kernels are running.

use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use crate::sync::Mutex;
use crate::{Event, Result, Stream, platform};

/// Tells the RPC server's thread whether kernels are running, without a driver call.
///
/// That thread must not call the driver. The call could block behind another thread's wait for a
/// kernel, while that kernel waits for the server.
///
/// So work counts as running until its own stream has seen it finish. Work that has failed goes on
/// counting, and other threads can find that out with [`check`](Self::check).
#[derive(Default)]
pub struct Watch {
    work: Mutex<Work>,
    /// The word that the server's thread sleeps on. It changes whenever that thread should wake.
    wakeups: AtomicU32,
    closed: AtomicBool,
}

#[derive(Default)]
struct Work {
    /// How many calls of `follow` are still adding work to their stream.
    issuing: usize,
    /// An event after the work of each call that has returned.
    issued: Vec<Event>,
}

impl Watch {
    /// Calls `issue`, and watches the work that it adds to `stream`. The work counts as running
    /// from before the call, because a launch may not return until the server has answered its
    /// kernel.
    pub fn follow(
        &self,
        stream: &mut dyn Stream,
        issue: impl FnOnce(&mut dyn Stream) -> Result<()>,
    ) -> Result<()> {
        self.work.lock().issuing += 1;
        self.wake();
        let event = issue(stream).and_then(|()| stream.record());
        if event.is_err() {
            // Some of the work may be running, and there is no event to mark its end. So wait for
            // it here.
            let _ = stream.synchronize();
        }
        let mut work = self.work.lock();
        work.issuing -= 1;
        work.issued.retain(Event::is_unfinished);
        event.map(|event| work.issued.push(event))
    }

    /// Asks the driver whether any of the work has failed. The server's thread must not call this.
    pub fn check(&self) -> Result<()> {
        self.has_finished().map(drop)
    }

    /// Asks the driver whether all the work has finished. The server's thread must not call this.
    pub fn has_finished(&self) -> Result<bool> {
        let work = self.work.lock();
        let all_issued = work.issuing == 0;
        let pending: Vec<_> = work.issued.iter().filter(|it| it.is_unfinished()).cloned().collect();
        drop(work);
        pending.iter().try_fold(all_issued, |finished, event| Ok(event.poll()? && finished))
    }

    /// Whether any work may still be running. It is always false once the watch is closed.
    pub fn is_busy(&self) -> bool {
        let mut work = self.work.lock();
        work.issued.retain(Event::is_unfinished);
        (work.issuing > 0 || !work.issued.is_empty()) && !self.is_closed()
    }

    /// Sleeps until there is work, and returns true. Returns false once the watch is closed.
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

    /// Closes the watch, and wakes the server's thread.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Release);
        self.wake();
    }

    /// Whether the watch has been closed.
    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }

    fn wake(&self) {
        self.wakeups.fetch_add(1, Ordering::Release);
        platform::current().wake(&self.wakeups);
    }
}
