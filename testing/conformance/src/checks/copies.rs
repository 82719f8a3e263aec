//! Flat copies. Each compares whole buffers, so a byte too many shows as well as one too few.

use offramp_core::{Context, Settings};

use crate::fixture::{Fixture, HostKind};
use crate::memory::Random;
use crate::report::{CheckResult, Stop, ensure_equal};
use crate::stream::Pair;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// Sizes on both sides of each threshold at which a stream changes how it copies.
#[rustfmt::skip]
const SIZES: [usize; 17] = [
    0, 1, 3, 8, 63, 257, 4099, 32 * KIB - 1, 32 * KIB, 64 * KIB, 64 * KIB + 1, 300_001,
    MIB - 1, MIB, 2 * MIB - 1, 2 * MIB + 1, LARGEST,
];
const LARGEST: usize = 9 * MIB + 13;
const MARGIN: usize = 256;

/// Each size, with the room around it and offsets at the destination and at the source.
fn placements() -> impl Iterator<Item = (usize, usize, usize, usize)> {
    const OFFSETS: [(usize, usize); 4] = [(1, 7), (0, 0), (64, 3), (13, 128)];
    SIZES.into_iter().enumerate().flat_map(|(index, size)| {
        let offsets = OFFSETS.into_iter().cycle().skip(index).take(if size < MIB { 4 } else { 1 });
        offsets.map(move |(to, from)| (size, size + MARGIN, to, from))
    })
}

pub(super) fn sizes(fixture: &Fixture<'_>, kind: HostKind) -> CheckResult {
    let mut random = Random(2);
    let blank = vec![0; LARGEST + MARGIN];
    let host = fixture.shared(kind, &blank)?.0;
    let device = fixture.device(&blank)?;
    let mut stream = fixture.stream()?;
    for (size, room, to, from) in placements() {
        let host = host.part(0, room);
        let device = device.part(0, room);
        let mut on_host = random.bytes(room);
        let mut on_device = random.bytes(room);
        host.write(&on_host);
        fixture.store(device, &on_device)?;

        stream.upload(device.part(to, size), host.part(from, size))?;
        stream.inner.synchronize()?;
        on_device[to..][..size].copy_from_slice(&on_host[from..][..size]);
        ensure_equal(
            format_args!("{size} bytes up, {from} to {to}"),
            &fixture.fetch(device)?,
            &on_device,
        )?;

        on_host = random.bytes(room);
        host.write(&on_host);
        stream.download(host.part(to, size), device.part(from, size))?;
        stream.inner.synchronize()?;
        on_host[to..][..size].copy_from_slice(&on_device[from..][..size]);
        ensure_equal(format_args!("{size} bytes down, {from} to {to}"), &host.read(), &on_host)?;
    }
    Ok(())
}

/// Copies from the memory of `source`, which is `fixture` itself or a peer.
fn between(fixture: &Fixture<'_>, source: &Fixture<'_>) -> CheckResult {
    let mut random = Random(3);
    let bytes = random.bytes(LARGEST + MARGIN);
    let origin = source.device(&bytes)?;
    let target = fixture.device(&bytes)?;
    let mut stream = fixture.stream()?;
    for (size, room, to, from) in placements() {
        let mut expected = random.bytes(room);
        fixture.store(target.part(0, room), &expected)?;
        if source.index == fixture.index {
            stream.copy(target.part(to, size), origin.part(from, size))?;
        } else {
            let peer = source.context.device();
            stream.copy_from_peer(target.part(to, size), peer, origin.part(from, size))?;
        }
        stream.inner.synchronize()?;
        expected[to..][..size].copy_from_slice(&bytes[from..][..size]);
        let found = fixture.fetch(target.part(0, room))?;
        ensure_equal(format_args!("{size} bytes, {from} to {to}"), &found, &expected)?;
    }
    Ok(())
}

pub(super) fn within(fixture: &Fixture<'_>) -> CheckResult {
    between(fixture, fixture)
}

pub(super) fn from_peer(fixture: &Fixture<'_>) -> CheckResult {
    let devices = fixture.backend.devices();
    let others = (1..devices.len()).map(|step| (fixture.index + step) % devices.len());
    for index in others.filter(|&index| devices[index].target.runs(fixture.image.target())) {
        let peer = Context::new(fixture.backend.open(index)?, &Settings::default())?;
        if fixture.context.device().reaches(peer.device()) {
            return between(
                fixture,
                &Fixture::new(fixture.backend, index, &peer, fixture.image, &[])?,
            );
        }
    }
    Err(Stop::Skip("it reaches no other device"))
}

/// Enough copies before one wait to fill the stream's own buffer and its share of the pool.
pub(super) fn unfinished(fixture: &Fixture<'_>) -> CheckResult {
    let mut random = Random(4);
    let sizes: Vec<_> = (0..300).map(|i| 1 + random.below([100, 9000, 200_000][i % 3])).collect();
    let bytes = random.bytes(sizes.iter().sum());
    let blank = vec![0; bytes.len()];
    let from = fixture.pageable(&bytes);
    let device = fixture.device(&blank)?;
    let to = fixture.pageable(&blank);
    let parts =
        sizes.iter().scan(0, |end, &size| Some((std::mem::replace(end, *end + size), size)));
    let mut stream = fixture.stream()?;
    for (offset, size) in parts.clone() {
        stream.upload(device.part(offset, size), from.part(offset, size))?;
    }
    for (offset, size) in parts {
        stream.download(to.part(offset, size), device.part(offset, size))?;
    }
    stream.inner.synchronize()?;
    ensure_equal("there and back", &to.read(), &bytes)
}

pub(super) fn joined(fixture: &Fixture<'_>) -> CheckResult {
    pieces(fixture, true)
}

pub(super) fn separate(fixture: &Fixture<'_>) -> CheckResult {
    pieces(fixture, false)
}

/// Copies one list of pieces, most of them small and close together. Their device addresses rise
/// while their host addresses fall.
fn pieces(fixture: &Fixture<'_>, joined: bool) -> CheckResult {
    let mut random = Random(5);
    let mut places = Vec::new();
    let mut end = 0;
    for index in 0..600 {
        let gap = if index % 97 == 0 { 20 * KIB } else { random.below(3) * random.below(40) };
        let size = match index {
            100 => 3 * MIB,
            200..230 => 100 * KIB,
            _ => random.below(300) * random.below(4),
        };
        places.push((end + gap, size));
        end += gap + size;
    }
    let mirrored = |offset: usize, size: usize| end - offset - size;
    let on_host = random.bytes(end);
    let before = random.bytes(end);
    let host = fixture.pageable(&on_host);
    let device = fixture.device(&before)?;
    let pair = |&(at, size)| (host.part(mirrored(at, size), size), device.part(at, size), joined);
    let pairs: Vec<Pair<'_>> = places.iter().map(pair).collect();
    let mut stream = fixture.stream()?;

    stream.upload_all(&pairs)?;
    stream.inner.synchronize()?;
    let found = fixture.fetch(device)?;
    // An upload may overwrite the gaps between joined pieces.
    let mut on_device = if joined { found.clone() } else { before };
    for &(at, size) in &places {
        on_device[at..][..size].copy_from_slice(&on_host[mirrored(at, size)..][..size]);
    }
    ensure_equal("up", &found, &on_device)?;

    let mut on_host = random.bytes(end);
    host.write(&on_host);
    stream.download_all(&pairs)?;
    stream.inner.synchronize()?;
    for &(at, size) in &places {
        on_host[mirrored(at, size)..][..size].copy_from_slice(&on_device[at..][..size]);
    }
    ensure_equal("down", &host.read(), &on_host)
}

pub(super) fn fills(fixture: &Fixture<'_>) -> CheckResult {
    let mut random = Random(6);
    let device = fixture.device(&vec![0; LARGEST + MARGIN])?;
    let mut stream = fixture.stream()?;
    for (size, room, to, _) in placements() {
        let mut expected = random.bytes(room);
        let value = random.word() as u8;
        fixture.store(device.part(0, room), &expected)?;
        stream.fill(device.part(to, size), value)?;
        stream.inner.synchronize()?;
        expected[to..][..size].copy_from_slice(&vec![value; size]);
        ensure_equal(
            format_args!("{size} bytes at {to}"),
            &fixture.fetch(device.part(0, room))?,
            &expected,
        )?;
    }
    Ok(())
}
