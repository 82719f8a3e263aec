//! The order of operations within a stream, between streams and between threads.

use std::thread;

use super::gate::gated;
use crate::memory::{Random, WORD, to_bytes, transformed};
use crate::report::{Stop, Verdict, ensure, same};
use crate::rig::{HostKind, Rig};

/// Runs `steps` random operations on one small buffer, and the same on a model of it.
fn against_model(rig: &Rig<'_>, seed: u64, steps: usize) -> Verdict {
    const HALF: usize = 32;
    let mut random = Random(seed);
    let (mut model, inputs) = (random.words(2 * HALF), random.words(2 * HALF));
    let (device, input) = (rig.device(&to_bytes(&model))?, rig.pageable(&to_bytes(&inputs)));
    let output = rig.pageable(&vec![0; steps * HALF * WORD]);
    let (mut expected, mut lane) = (Vec::new(), rig.lane()?);
    for _ in 0..steps {
        // Two ranges, one in each half.
        let (count, half) = (1 + random.below(HALF), random.below(2));
        let [to, from] = [half, 1 - half].map(|half| half * HALF + random.below(HALF - count + 1));
        let (target, origin) = (device.words(to, count), device.words(from, count));
        let value = random.word();
        match random.below(24) {
            0..4 => {
                lane.upload(target, input.words(from, count))?;
                model[to..][..count].copy_from_slice(&inputs[from..][..count]);
            }
            4..8 => {
                lane.download(output.words(expected.len(), count), origin)?;
                expected.extend_from_slice(&model[from..][..count]);
            }
            8..12 => {
                lane.copy(target, origin)?;
                model.copy_within(from..from + count, to);
            }
            12..20 => {
                lane.transform(target, origin, value)?;
                (0..count).for_each(|i| model[to + i] = transformed(model[from + i], value));
            }
            20 => {
                lane.fill(target, value as u8)?;
                model[to..][..count].fill(u64::from_le_bytes([value as u8; WORD]));
            }
            21 => _ = lane.stream.poll()?,
            22 => lane.stream.flush()?,
            _ => {
                // Go on in another stream.
                let (event, mut next) = (lane.stream.record()?, rig.lane()?);
                lane.stream.flush()?;
                next.stream.wait_for(&event)?;
                std::mem::swap(&mut lane, &mut next);
            }
        }
    }
    lane.stream.synchronize()?;
    let downloads = output.words(0, expected.len()).read_words();
    same(format_args!("seed {seed}, downloads"), &downloads, &expected)?;
    same(format_args!("seed {seed}, at the end"), &rig.fetch_words(device)?, &model)
}

pub(super) fn random(rig: &Rig<'_>) -> Verdict {
    (0..4).try_for_each(|seed| against_model(rig, seed, 400))
}

pub(super) fn threads(rig: &Rig<'_>) -> Verdict {
    let work = |thread: u64| {
        let bytes = Random(thread).bytes((2 << 20) + 77);
        same("a large copy", &rig.fetch(rig.device(&bytes)?)?, &bytes)?;
        (0..4).try_for_each(|round| against_model(rig, 100 * thread + round, 50))
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (1..=12).map(|thread| scope.spawn(move || work(thread))).collect();
        threads.into_iter().try_for_each(|thread| {
            thread.join().unwrap_or_else(|_| Err(Stop::Fail("a thread panicked".into())))
        })
    })
}

/// A download and an upload of the same host bytes, with no wait between them.
pub(super) fn through_host(rig: &Rig<'_>) -> Verdict {
    let mut random = Random(9);
    for kind in [HostKind::Pageable, HostKind::Pinned] {
        for size in [8, 40_000, 3 << 20] {
            let (bytes, blank) = (random.bytes(size), vec![0; size]);
            let (first, second) = (rig.device(&bytes)?, rig.device(&blank)?);
            let (host, mut lane) = (rig.shared(kind, &blank)?.0, rig.lane()?);
            lane.download(host, first)?;
            lane.upload(second, host)?;
            lane.stream.synchronize()?;
            same(format_args!("{size} {kind:?} bytes"), &rig.fetch(second)?, &bytes)?;
        }
    }
    // The later of two downloads wins, though only the earlier may need staging.
    let (small, large) = (random.bytes(64), random.bytes(40_000));
    let (first, second) = (rig.device(&small)?, rig.device(&large)?);
    let (host, mut lane) = (rig.shared(HostKind::Pinned, &vec![0; large.len()])?.0, rig.lane()?);
    lane.download(host.part(0, small.len()), first)?;
    lane.download(host, second)?;
    lane.stream.synchronize()?;
    same("two downloads to one place", &host.read(), &large)
}

/// More unfinished operations than a stream or a queue starts with room for.
pub(super) fn growth(rig: &Rig<'_>) -> Verdict {
    const STEPS: usize = 700;
    let (data, history) = (rig.device(&to_bytes(&[1]))?, rig.pageable(&[0; STEPS * WORD]));
    gated(rig, |lane, _| {
        let (mut value, mut expected) = (1, Vec::new());
        for step in 0..STEPS {
            lane.transform(data, data, step as u64)?;
            lane.download(history.words(step, 1), data)?;
            value = transformed(value, step as u64);
            expected.push(value);
        }
        lane.stream.synchronize()?;
        same("the history", &history.read_words(), &expected)
    })
}

/// One word passes along more streams than a device has queues, while the first is held up.
pub(super) fn events(rig: &Rig<'_>) -> Verdict {
    let data = rig.device(&to_bytes(&[1]))?;
    let mut lanes = (0..9).map(|_| rig.lane()).collect::<Result<Vec<_>, _>>()?;
    ensure!(lanes[0].stream.record()?.poll()?, "the event of an idle stream is pending");
    gated(rig, |first, gate| {
        first.transform(data, data, 100)?;
        let (mut event, mut value) = (first.stream.record()?, transformed(1, 100));
        let oldest = event.clone();
        first.stream.flush()?;
        for step in 0..2 * lanes.len() {
            let turn = step % lanes.len();
            let lane = &mut lanes[turn];
            lane.stream.wait_for(&event)?;
            lane.transform(data, data, step as u64)?;
            (event, value) = (lane.stream.record()?, transformed(value, step as u64));
            lane.stream.flush()?;
        }
        ensure!(!event.poll()? || gate.is_open(), "an event completed before the one it follows");
        event.wait()?;
        same("after the last event", &rig.fetch_words(data)?, &[value])?;

        // An event that is still held stays complete, however its stream goes on.
        first.stream.synchronize()?;
        first.transform(data, data, 0)?;
        let _newer = first.stream.record()?;
        ensure!(oldest.poll()?, "a completed event became pending again");
        Ok(())
    })
}

pub(super) fn polling_and_dropping(rig: &Rig<'_>) -> Verdict {
    let (data, host) = (rig.device(&to_bytes(&[1]))?, rig.pageable(&[0; WORD]));
    ensure!(rig.lane()?.stream.poll()?, "a new stream is busy");
    gated(rig, |lane, gate| {
        lane.transform(data, data, 2)?;
        lane.download(host, data)?;
        while !lane.stream.poll()? {
            thread::yield_now();
        }
        ensure!(gate.is_open(), "the stream finished before its first kernel could");
        same("after polling", &host.read_words(), &[5])
    })?;
    gated(rig, |lane, _| {
        lane.transform(data, data, 2)?;
        Ok(lane.download(host, data)?)
    })?;
    same("after dropping", &host.read_words(), &[17])
}
