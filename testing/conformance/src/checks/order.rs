//! The order of operations within a stream, between streams and between threads.

use std::thread;

use super::gate::gated;
use crate::fixture::{Fixture, HostKind};
use crate::memory::{Random, WORD, to_bytes, transformed};
use crate::report::{CheckResult, Stop, ensure, ensure_equal};

/// Runs `steps` random operations on one small buffer, and the same on a model of it.
fn against_model(fixture: &Fixture<'_>, seed: u64, steps: usize) -> CheckResult {
    const HALF: usize = 32;
    let mut random = Random(seed);
    let mut model = random.words(2 * HALF);
    let inputs = random.words(2 * HALF);
    let device = fixture.device(&to_bytes(&model))?;
    let input = fixture.pageable(&to_bytes(&inputs));
    let output = fixture.pageable(&vec![0; steps * HALF * WORD]);
    let mut expected = Vec::new();
    let mut stream = fixture.stream()?;
    for _ in 0..steps {
        // Two ranges, one in each half.
        let count = 1 + random.below(HALF);
        let half = random.below(2);
        let [to, from] = [half, 1 - half].map(|half| half * HALF + random.below(HALF - count + 1));
        let target = device.words(to, count);
        let origin = device.words(from, count);
        let value = random.word();
        match random.below(24) {
            0..4 => {
                stream.upload(target, input.words(from, count))?;
                model[to..][..count].copy_from_slice(&inputs[from..][..count]);
            }
            4..8 => {
                stream.download(output.words(expected.len(), count), origin)?;
                expected.extend_from_slice(&model[from..][..count]);
            }
            8..12 => {
                stream.copy(target, origin)?;
                model.copy_within(from..from + count, to);
            }
            12..20 => {
                stream.transform(target, origin, value)?;
                (0..count).for_each(|i| model[to + i] = transformed(model[from + i], value));
            }
            20 => {
                stream.fill(target, value as u8)?;
                model[to..][..count].fill(u64::from_le_bytes([value as u8; WORD]));
            }
            21 => _ = stream.inner.poll()?,
            22 => stream.inner.flush()?,
            _ => {
                // Go on in another stream.
                let event = stream.inner.record()?;
                let mut next = fixture.stream()?;
                stream.inner.flush()?;
                next.inner.wait_for(&event)?;
                std::mem::swap(&mut stream, &mut next);
            }
        }
    }
    stream.inner.synchronize()?;
    let downloads = output.words(0, expected.len()).read_words();
    ensure_equal(format_args!("seed {seed}, downloads"), &downloads, &expected)?;
    ensure_equal(format_args!("seed {seed}, at the end"), &fixture.fetch_words(device)?, &model)
}

pub(super) fn random(fixture: &Fixture<'_>) -> CheckResult {
    (0..4).try_for_each(|seed| against_model(fixture, seed, 400))
}

pub(super) fn threads(fixture: &Fixture<'_>) -> CheckResult {
    let work = |thread: u64| {
        let bytes = Random(thread).bytes((2 << 20) + 77);
        ensure_equal("a large copy", &fixture.fetch(fixture.device(&bytes)?)?, &bytes)?;
        (0..4).try_for_each(|round| against_model(fixture, 100 * thread + round, 50))
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (1..=12).map(|thread| scope.spawn(move || work(thread))).collect();
        threads.into_iter().try_for_each(|thread| {
            thread.join().unwrap_or_else(|_| Err(Stop::Fail("a thread panicked".into())))
        })
    })
}

/// A download and an upload of the same host bytes, with no wait between them.
pub(super) fn through_host(fixture: &Fixture<'_>) -> CheckResult {
    let mut random = Random(9);
    for kind in [HostKind::Pageable, HostKind::Pinned] {
        for size in [8, 40_000, 3 << 20] {
            let bytes = random.bytes(size);
            let blank = vec![0; size];
            let first = fixture.device(&bytes)?;
            let second = fixture.device(&blank)?;
            let host = fixture.shared(kind, &blank)?.0;
            let mut stream = fixture.stream()?;
            stream.download(host, first)?;
            stream.upload(second, host)?;
            stream.inner.synchronize()?;
            ensure_equal(format_args!("{size} {kind:?} bytes"), &fixture.fetch(second)?, &bytes)?;
        }
    }
    // The later of two downloads wins, though only the earlier may need staging.
    let small = random.bytes(64);
    let large = random.bytes(40_000);
    let first = fixture.device(&small)?;
    let second = fixture.device(&large)?;
    let host = fixture.shared(HostKind::Pinned, &vec![0; large.len()])?.0;
    let mut stream = fixture.stream()?;
    stream.download(host.part(0, small.len()), first)?;
    stream.download(host, second)?;
    stream.inner.synchronize()?;
    ensure_equal("two downloads to one place", &host.read(), &large)
}

/// More unfinished operations than a stream or a queue starts with room for.
pub(super) fn growth(fixture: &Fixture<'_>) -> CheckResult {
    const STEPS: usize = 700;
    let data = fixture.device(&to_bytes(&[1]))?;
    let history = fixture.pageable(&[0; STEPS * WORD]);
    gated(fixture, |stream, _| {
        let mut value = 1;
        let mut expected = Vec::new();
        for step in 0..STEPS {
            stream.transform(data, data, step as u64)?;
            stream.download(history.words(step, 1), data)?;
            value = transformed(value, step as u64);
            expected.push(value);
        }
        stream.inner.synchronize()?;
        ensure_equal("the history", &history.read_words(), &expected)
    })
}

/// One word passes along more streams than a device has queues, while the first is held up.
pub(super) fn events(fixture: &Fixture<'_>) -> CheckResult {
    let data = fixture.device(&to_bytes(&[1]))?;
    let mut streams = (0..9).map(|_| fixture.stream()).collect::<Result<Vec<_>, _>>()?;
    ensure!(streams[0].inner.record()?.poll()?, "the event of an idle stream is pending");
    gated(fixture, |first, gate| {
        first.transform(data, data, 100)?;
        let mut event = first.inner.record()?;
        let mut value = transformed(1, 100);
        let oldest = event.clone();
        first.inner.flush()?;
        for step in 0..2 * streams.len() {
            let turn = step % streams.len();
            let stream = &mut streams[turn];
            stream.inner.wait_for(&event)?;
            stream.transform(data, data, step as u64)?;
            event = stream.inner.record()?;
            value = transformed(value, step as u64);
            stream.inner.flush()?;
        }
        ensure!(!event.poll()? || gate.is_open(), "an event completed before the one it follows");
        event.wait()?;
        ensure_equal("after the last event", &fixture.fetch_words(data)?, &[value])?;

        // An event that is still held stays complete, however its stream goes on.
        first.inner.synchronize()?;
        first.transform(data, data, 0)?;
        let _newer = first.inner.record()?;
        ensure!(oldest.poll()?, "a completed event became pending again");
        Ok(())
    })
}

pub(super) fn polling_and_dropping(fixture: &Fixture<'_>) -> CheckResult {
    let data = fixture.device(&to_bytes(&[1]))?;
    let host = fixture.pageable(&[0; WORD]);
    ensure!(fixture.stream()?.inner.poll()?, "a new stream is busy");
    gated(fixture, |stream, gate| {
        stream.transform(data, data, 2)?;
        stream.download(host, data)?;
        while !stream.inner.poll()? {
            thread::yield_now();
        }
        ensure!(gate.is_open(), "the stream finished before its first kernel could");
        ensure_equal("after polling", &host.read_words(), &[5])
    })?;
    gated(fixture, |stream, _| {
        stream.transform(data, data, 2)?;
        Ok(stream.download(host, data)?)
    })?;
    ensure_equal("after dropping", &host.read_words(), &[17])
}
