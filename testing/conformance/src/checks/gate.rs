//! Holds a stream up for a while, so that what follows is really unfinished.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use offramp_core::hal::Launch;

use crate::fixture::{Fixture, HostKind};
use crate::report::CheckResult;
use crate::stream::TestStream;

/// The gate opens after a fixed time, and not when the check says so, because a stream may block
/// its caller at any point. No result depends on this time: a slow machine only makes a check test
/// less.
const CLOSED_FOR: Duration = Duration::from_millis(50);

pub(super) struct Gate<'a>(&'a AtomicU64);

impl Gate<'_> {
    pub(super) fn is_open(&self) -> bool {
        self.0.load(Ordering::SeqCst) != 0
    }
}

/// Calls `check` with a stream whose first kernel waits for a flag in pinned memory.
pub(super) fn gated<'a>(
    fixture: &'a Fixture<'_>,
    check: impl FnOnce(&mut TestStream<'a>, &Gate<'_>) -> CheckResult,
) -> CheckResult {
    let (host, device) = fixture.shared(HostKind::Pinned, &[0; 8])?;
    // SAFETY: the word is aligned and the fixture's, and the device only reads it.
    let flag = unsafe { AtomicU64::from_ptr(host.address as *mut u64) };
    let kernel = fixture.module.kernel("await")?;
    let mut stream = fixture.stream()?;
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(CLOSED_FOR);
            flag.store(1, Ordering::SeqCst);
        });
        stream.launch(&Launch::new(&*kernel, &[device.address], 1, 1))?;
        check(&mut stream, &Gate(flag))
    })
}
