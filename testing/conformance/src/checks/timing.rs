//! Checks the times that a stream gives for its operations. Only their order is checked, which a
//! slow machine does not change.

use std::time::Duration;

use offramp_core::platform;
use offramp_core::stream::{TimeReceiver, TimeRequest, Timing};
use offramp_core::sync::Mutex;

use super::gate::gated;
use crate::fixture::Fixture;
use crate::memory::{to_bytes, transformed};
use crate::report::{CheckResult, ensure, ensure_equal};

/// The error that is allowed in converting the device's times to the host's clock.
const TOLERANCE: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Answers(Mutex<Vec<(u64, Timing)>>);

impl TimeReceiver for Answers {
    fn receive(&self, tag: u64, timing: Timing) {
        self.0.lock().push((tag, timing));
    }
}

pub(super) fn operations(fixture: &Fixture<'_>) -> CheckResult {
    let answers: &'static Answers = Box::leak(Box::default());
    // The sizes take different paths, and the later rounds reuse the timed signals.
    for words in [1, 4096, 1, 300_000] {
        let host = fixture.pageable(&to_bytes(&vec![3; words]));
        let device = fixture.device(&vec![0; host.size])?;
        let first = device.part(0, size_of::<u64>());
        let mut stream = fixture.stream()?;
        let before = platform::current().now();
        for step in 0..3 {
            stream.inner.start_timing(TimeRequest::new(answers, step));
            match step {
                0 => stream.upload(device, host),
                1 => stream.transform(first, first, 1),
                _ => stream.download(host, device),
            }?;
            stream.inner.stop_timing();
        }
        stream.transform(first, first, 1)?;
        stream.inner.synchronize()?;
        let after = platform::current().now();
        ensure_equal("the result", &host.read_words()[..1], &[transformed(3, 1)])?;
        let times = std::mem::take(&mut *answers.0.lock());
        ensure_equal("the answers", &Vec::from_iter(times.iter().map(|it| it.0)), &[0, 1, 2])?;
        for (_, Timing { start, end, busy, .. }) in &times {
            let is_within = *start + TOLERANCE >= before && *end <= after + TOLERANCE;
            let is_sound = !busy.is_zero() && *busy <= *end - *start + TOLERANCE;
            ensure!(is_within && is_sound, "{times:?} are not within {before:?} and {after:?}");
        }
    }
    Ok(())
}

pub(super) fn behind_kernel(fixture: &Fixture<'_>) -> CheckResult {
    let answers: &'static Answers = Box::leak(Box::default());
    let data = fixture.device(&to_bytes(&[3]))?;
    gated(fixture, |stream, gate| {
        stream.inner.start_timing(TimeRequest::new(answers, 0));
        stream.transform(data, data, 1)?;
        stream.inner.stop_timing();
        let is_answered = !answers.0.lock().is_empty();
        ensure!(!is_answered || gate.is_open(), "a time came before its kernel could run");
        stream.inner.synchronize()?;
        ensure!(answers.0.lock().len() == 1, "no time came");
        Ok(())
    })
}
