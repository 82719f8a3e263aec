//! Checks a device's description and its memory, and that it refuses bad requests.

use offramp_core::ErrorKind;
use offramp_core::hal::{ALLOCATION_ALIGNMENT, MemoryKind};
use offramp_core::image::{Format, Image};

use crate::fixture::{Fixture, HostKind};
use crate::memory::{Random, to_bytes, transformed};
use crate::report::{CheckResult, Stop, ensure, ensure_equal, ensure_error};

/// Shows that the device still copies and computes.
fn still_works(fixture: &Fixture<'_>) -> CheckResult {
    let data = fixture.device(&to_bytes(&[5]))?;
    fixture.stream()?.transform(data, data, 2)?;
    ensure_equal("afterwards", &fixture.fetch_words(data)?, &[17])
}

pub(super) fn description(fixture: &Fixture<'_>) -> CheckResult {
    let info = fixture.context.info();
    let all = fixture.backend.devices();
    ensure!(!info.name.is_empty(), "it has no name");
    ensure!(info.uid == all[fixture.index].uid, "it is not the device that was listed");
    ensure!(all.iter().filter(|it| it.uid == info.uid).count() == 1, "{} repeats", info.uid);
    ensure!(info.memory_bytes > 0 && info.resident_waves() > 0, "it is empty: {info:?}");
    ensure!(info.wave_size > 0 && info.clock_hz > 0, "it is empty: {info:?}");
    ensure!((1..=info.max_threads).contains(&info.default_threads), "threads: {info:?}");
    ensure!((1..=info.max_groups[0]).contains(&info.default_groups), "groups: {info:?}");
    ensure!(info.unified_memory || !info.prefers_zero_copy, "zero-copy needs unified memory");
    let threads = fixture.transform.max_threads();
    ensure!((1..=info.max_threads).contains(&threads), "a kernel takes {threads} threads");
    ensure!(fixture.transform.resident_groups(1, 0) != Some(0), "no group of one thread fits");
    ensure!(fixture.backend.open(all.len()).is_err(), "a device past the last one opens");
    Ok(())
}

pub(super) fn allocations(fixture: &Fixture<'_>) -> CheckResult {
    let device = fixture.context.device();
    for kind in [MemoryKind::Device, MemoryKind::Pinned] {
        let mut blocks = Vec::new();
        for size in [1, 255, 4097, 1, (1 << 20) + 1, (5 << 20) + 3] {
            blocks.push((device.allocate(kind, size)?, size));
        }
        for &(address, size) in &blocks {
            // SAFETY: it was allocated with this kind and size, and never used.
            unsafe { device.free(kind, address, size) }?;
        }
        blocks.sort_unstable();
        let aligned = blocks.iter().all(|(at, _)| at.is_multiple_of(ALLOCATION_ALIGNMENT as u64));
        let apart = blocks.windows(2).all(|pair| pair[0].0 + pair[0].1 as u64 <= pair[1].0);
        ensure!(aligned && apart, "{kind:?} blocks are misaligned or overlap: {blocks:x?}");
    }
    Ok(())
}

pub(super) fn exhaustion(fixture: &Fixture<'_>) -> CheckResult {
    let kept = fixture.device(&to_bytes(&[7]))?;
    let absurd = (fixture.context.info().memory_bytes as usize).saturating_mul(16);
    for size in [absurd, usize::MAX] {
        let what = format!("allocating {size} bytes");
        ensure_error(&what, fixture.context.allocate(size, 1), ErrorKind::OutOfMemory)?;
    }
    ensure_equal("memory from before", &fixture.fetch_words(kept)?, &[7])?;
    still_works(fixture)
}

/// Damages an image in a way that `Image::parse` accepts, so that the back end's loader must find
/// it.
pub(super) fn damaged_image(fixture: &Fixture<'_>) -> CheckResult {
    const TYPE: usize = 16;
    const SEGMENT_COUNT: usize = 56;
    const SECTION_COUNT: usize = 60;
    let mut bytes = fixture.image.bytes().to_vec();
    if fixture.image.format() == Format::Elf {
        for field in [TYPE, SEGMENT_COUNT, SECTION_COUNT] {
            bytes[field..field + 2].fill(0);
        }
    } else {
        bytes.extend(b"\n.visible .entry cut_short(.param");
    }
    let image = Image::parse(&bytes)?;
    // SAFETY: the suite's caller trusts the image, and a loader finds this damage before it runs
    // any code.
    let loaded = unsafe { fixture.context.device().load(&image) };
    ensure_error("loading it", loaded, ErrorKind::InvalidImage)?;
    still_works(fixture)
}

pub(super) fn foreign_images(fixture: &Fixture<'_>) -> CheckResult {
    let parsed = fixture.all_images.iter().filter_map(|bytes| Image::parse(bytes).ok());
    let foreign: Vec<_> =
        parsed.filter(|it| !fixture.context.info().target.runs(it.target())).collect();
    if foreign.is_empty() {
        return Err(Stop::Skip("no image for another device was given"));
    }
    for image in &foreign {
        let what = format!("loading an image for {}", image.target());
        // SAFETY: the suite's caller vouches for the images.
        let loaded = unsafe { fixture.context.device().load(image) };
        ensure_error(&what, loaded, ErrorKind::IncompatibleImage)?;
    }
    still_works(fixture)
}

pub(super) fn kernel_on(fixture: &Fixture<'_>, kind: HostKind) -> CheckResult {
    if matches!(kind, HostKind::Pageable) && !fixture.context.info().unified_memory {
        return Err(Stop::Skip("no unified memory"));
    }
    let mut random = Random(1);
    let (host, device) = fixture.shared(kind, &[0; 8000])?;
    let mut stream = fixture.stream()?;
    // From the second round on, a stale cache on either side would show.
    for addend in 0..3 {
        let words = random.words(1000);
        host.write(&to_bytes(&words));
        stream.transform(device, device, addend)?;
        stream.inner.synchronize()?;
        let expected: Vec<_> = words.iter().map(|&word| transformed(word, addend)).collect();
        ensure_equal(format_args!("round {addend}"), &host.read_words(), &expected)?;
    }
    Ok(())
}
