//! What a device says of itself, its memory, and what it refuses.

use offramp_core::ErrorKind;
use offramp_core::hal::{ALLOCATION_ALIGNMENT, MemoryKind};
use offramp_core::image::{Format, Image};

use crate::memory::{Random, to_bytes, transformed};
use crate::report::{Stop, Verdict, ensure, refused, same};
use crate::rig::{HostKind, Rig};

/// Shows that the device still copies and computes.
fn carries_on(rig: &Rig<'_>) -> Verdict {
    let data = rig.device(&to_bytes(&[5]))?;
    rig.lane()?.transform(data, data, 2)?;
    same("afterwards", &rig.fetch_words(data)?, &[17])
}

pub(super) fn description(rig: &Rig<'_>) -> Verdict {
    let (info, all) = (rig.context.info(), rig.backend.devices());
    ensure!(!info.name.is_empty(), "it has no name");
    ensure!(info.uid == all[rig.index].uid, "it is not the device that was listed");
    ensure!(all.iter().filter(|it| it.uid == info.uid).count() == 1, "{} repeats", info.uid);
    ensure!(info.memory_bytes > 0 && info.resident_waves() > 0, "it is empty: {info:?}");
    ensure!(info.wave_size > 0 && info.clock_hz > 0, "it is empty: {info:?}");
    ensure!((1..=info.max_threads).contains(&info.default_threads), "threads: {info:?}");
    ensure!((1..=info.max_groups[0]).contains(&info.default_groups), "groups: {info:?}");
    ensure!(info.unified_memory || !info.prefers_zero_copy, "zero-copy needs unified memory");
    let threads = rig.transform.max_threads();
    ensure!((1..=info.max_threads).contains(&threads), "a kernel takes {threads} threads");
    ensure!(rig.transform.resident_groups(1, 0) != Some(0), "no group of one thread fits");
    ensure!(rig.backend.open(all.len()).is_err(), "a device past the last one opens");
    Ok(())
}

pub(super) fn allocations(rig: &Rig<'_>) -> Verdict {
    let device = rig.context.device();
    for kind in [MemoryKind::Device, MemoryKind::Pinned] {
        let mut blocks = Vec::new();
        for size in [1, 255, 4097, 1, (1 << 20) + 1, (5 << 20) + 3] {
            blocks.push((device.allocate(kind, size)?, size));
        }
        for &(address, size) in &blocks {
            // SAFETY: it was allocated so, and never used.
            unsafe { device.free(kind, address, size) }?;
        }
        blocks.sort_unstable();
        let aligned = blocks.iter().all(|(at, _)| at.is_multiple_of(ALLOCATION_ALIGNMENT as u64));
        let apart = blocks.windows(2).all(|pair| pair[0].0 + pair[0].1 as u64 <= pair[1].0);
        ensure!(aligned && apart, "{kind:?} blocks are misaligned or overlap: {blocks:x?}");
    }
    Ok(())
}

pub(super) fn exhaustion(rig: &Rig<'_>) -> Verdict {
    let kept = rig.device(&to_bytes(&[7]))?;
    let absurd = (rig.context.info().memory_bytes as usize).saturating_mul(16);
    for size in [absurd, usize::MAX] {
        let what = format!("allocating {size} bytes");
        refused(&what, rig.context.allocate(size, 1), ErrorKind::OutOfMemory)?;
    }
    same("memory from before", &rig.fetch_words(kept)?, &[7])?;
    carries_on(rig)
}

/// Damage that the image reader lets through, for the back end's loader to find.
pub(super) fn damaged_image(rig: &Rig<'_>) -> Verdict {
    const TYPE: usize = 16;
    const SEGMENT_COUNT: usize = 56;
    const SECTION_COUNT: usize = 60;
    let mut bytes = rig.image.bytes().to_vec();
    if rig.image.format() == Format::Elf {
        for field in [TYPE, SEGMENT_COUNT, SECTION_COUNT] {
            bytes[field..field + 2].fill(0);
        }
    } else {
        bytes.extend(b"\n.visible .entry cut_short(.param");
    }
    let image = Image::parse(&bytes)?;
    refused("loading it", rig.context.device().load(&image), ErrorKind::InvalidImage)?;
    carries_on(rig)
}

pub(super) fn foreign_images(rig: &Rig<'_>) -> Verdict {
    let parsed = rig.all_images.iter().filter_map(|bytes| Image::parse(bytes).ok());
    let foreign: Vec<_> =
        parsed.filter(|it| !rig.context.info().target.runs(it.target())).collect();
    if foreign.is_empty() {
        return Err(Stop::Skip("no image for another device was given"));
    }
    for image in &foreign {
        let what = format!("loading an image for {}", image.target());
        refused(&what, rig.context.device().load(image), ErrorKind::IncompatibleImage)?;
    }
    carries_on(rig)
}

pub(super) fn kernel_on(rig: &Rig<'_>, kind: HostKind) -> Verdict {
    if matches!(kind, HostKind::Pageable) && !rig.context.info().unified_memory {
        return Err(Stop::Skip("no unified memory"));
    }
    let mut random = Random(1);
    let (host, device) = rig.shared(kind, &[0; 8000])?;
    let mut lane = rig.lane()?;
    // From the second round on, a stale cache on either side would show.
    for addend in 0..3 {
        let words = random.words(1000);
        host.write(&to_bytes(&words));
        lane.transform(device, device, addend)?;
        lane.stream.synchronize()?;
        let expected: Vec<_> = words.iter().map(|&word| transformed(word, addend)).collect();
        same(format_args!("round {addend}"), &host.read_words(), &expected)?;
    }
    Ok(())
}
