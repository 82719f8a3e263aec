//! A kernel that writes to no memory at all.

use std::thread;

use offramp_core::hal::Launch;
use offramp_core::{ErrorKind, Result};

use super::gate::gated;
use crate::memory::WORD;
use crate::report::{Stop, Verdict, refused, same};
use crate::rig::Rig;

pub(crate) fn fault(rig: &Rig<'_>) -> Verdict {
    if rig.is_cpu() {
        return Err(Stop::Skip("a fault on the CPU is the process's own"));
    }
    let (data, host) = (rig.device(&[1; WORD])?, rig.pageable(&[0; WORD]));
    let (mut sleeper, mut poller) = (rig.lane()?, rig.lane()?);
    let faulted = |who, result: Result<()>| refused(who, result, ErrorKind::DeviceFault);
    gated(rig, |lane, _| {
        let nowhere = WORD as u64;
        let submitted = lane
            .launch(&Launch::new(&*rig.transform, &[nowhere, data.address, 1, 0], 1, 1))
            .and_then(|()| lane.download(host, data))
            .and_then(|()| lane.stream.record())
            .and_then(|event| lane.stream.flush().map(|()| event));
        // On a slow machine the fault may come first. Any call may then be the one to report it.
        let event = || submitted.clone();
        thread::scope(|scope| {
            let waiters = [
                scope.spawn(|| faulted("waiting for its event", event().and_then(|it| it.wait()))),
                scope.spawn(|| {
                    let waited = event()
                        .and_then(|event| sleeper.stream.wait_for(&event))
                        .and_then(|()| sleeper.stream.synchronize());
                    faulted("waiting for a stream behind it", waited)
                }),
                scope.spawn(|| {
                    let mut poll = || {
                        poller.stream.wait_for(&event()?)?;
                        while !poller.stream.poll()? {
                            thread::yield_now();
                        }
                        Ok(())
                    };
                    faulted("polling a stream behind it", poll())
                }),
            ];
            faulted("waiting for its stream", lane.stream.synchronize())?;
            waiters.into_iter().try_for_each(|waiter| {
                waiter.join().unwrap_or_else(|_| Err(Stop::Fail("a waiter panicked".into())))
            })
        })?;
        faulted("waiting a second time", lane.stream.synchronize())
    })?;
    same("a download behind the fault", &host.read_words(), &[0])
}
