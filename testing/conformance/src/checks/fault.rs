//! Checks that a kernel's write to a bad address wakes every waiter with an error.

use std::thread;

use offramp_core::hal::Launch;
use offramp_core::{ErrorKind, Result};

use super::gate::gated;
use crate::fixture::Fixture;
use crate::memory::WORD;
use crate::report::{CheckResult, Stop, ensure_equal, ensure_error};

pub(crate) fn fault(fixture: &Fixture<'_>) -> CheckResult {
    if fixture.is_cpu() {
        return Err(Stop::Skip("a fault on the CPU is the process's own"));
    }
    let data = fixture.device(&[1; WORD])?;
    let host = fixture.pageable(&[0; WORD]);
    let mut sleeper = fixture.stream()?;
    let mut poller = fixture.stream()?;
    let faulted = |who, result: Result<()>| ensure_error(who, result, ErrorKind::DeviceFault);
    gated(fixture, |stream, _| {
        let bad_address = WORD as u64;
        let submitted = stream
            .launch(&Launch::new(&*fixture.transform, &[bad_address, data.address, 1, 0], 1, 1))
            .and_then(|()| stream.download(host, data))
            .and_then(|()| stream.inner.record())
            .and_then(|event| stream.inner.flush().map(|()| event));
        // On a slow machine the fault may come first. Any call may then be the one to report it.
        let event = || submitted.clone();
        thread::scope(|scope| {
            let waiters = [
                scope.spawn(|| faulted("waiting for its event", event().and_then(|it| it.wait()))),
                scope.spawn(|| {
                    let waited = event()
                        .and_then(|event| sleeper.inner.wait_for(&event))
                        .and_then(|()| sleeper.inner.synchronize());
                    faulted("waiting for a stream behind it", waited)
                }),
                scope.spawn(|| {
                    let mut poll = || {
                        poller.inner.wait_for(&event()?)?;
                        while !poller.inner.poll()? {
                            thread::yield_now();
                        }
                        Ok(())
                    };
                    faulted("polling a stream behind it", poll())
                }),
            ];
            faulted("waiting for its stream", stream.inner.synchronize())?;
            waiters.into_iter().try_for_each(|waiter| {
                waiter.join().unwrap_or_else(|_| Err(Stop::Fail("a waiter panicked".into())))
            })
        })?;
        faulted("waiting a second time", stream.inner.synchronize())
    })?;
    ensure_equal("a download behind the fault", &host.read_words(), &[0])
}
